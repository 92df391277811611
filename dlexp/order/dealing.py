"""Deal an epoch's order out to the ranks, and deal what is left again when the ranks change.

Everything here is a position in the order, and so is the same for any data. If rows are shuffled
within windows, position p stands for the row that comes p-th after that shuffle.

An epoch is a series of phases. A job that resumes with the same split goes on with its last phase.
Another split begins a new phase, in which the positions that no rank has consumed are dealt anew.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlexp.contracts import Ranges
from dlexp.index import Array
from dlexp.order.ranges import Lookup, chained, runs, span


class Split(NamedTuple):
    """The settings that divide an epoch's rows among ranks and batches."""

    world: int
    batch_size: int
    tail: str
    drop_last: bool


class Phase(NamedTuple):
    """A part of an epoch during which the `Split` stayed the same."""

    split: Split
    steps: int = 0
    """The number of batches that each rank has handed out in this phase."""
    lost: tuple[tuple[int, int], ...] = ()
    """A `(rank, count)` pair for each rank that skipped whole batches, and so is further along."""

    def passed(self, rank: int) -> int:
        """Return how many of its planned batches the rank has behind it."""
        return self.steps + dict(self.lost).get(rank, 0)


class Share(NamedTuple):
    """One rank's part of a phase, from the phase's start."""

    positions: Ranges
    padding: int
    """The number of positions at the end that repeat another rank's, to even out the ranks."""
    dropped: int
    """The number of further rows that `drop_last` has left out."""


def share_size(rows: int, rank: int, world: int, tail: str) -> int:
    """Return how many rows `shard` gives the rank."""
    share, extra = divmod(rows, world)
    if (tail == "keep" and rank < extra) or (tail == "pad" and extra):
        return share + 1
    return share


def shard(order: Ranges, rank: int, world: int, tail: str) -> Ranges:
    """Return a rank's consecutive share of the order.

    `keep` gives every id once, and shares that differ by at most one. `drop` and `pad` give equal
    shares, by leaving out the order's last ids or repeating its first.
    """
    rows = order.rows
    share, extra = divmod(rows, world)
    if tail == "keep" or not extra:
        first = rank * share + min(rank, extra)
        return order.cut(first, first + share + (rank < extra))
    if tail == "drop":
        return order.cut(rank * share, (rank + 1) * share)
    first = rank * (share + 1) % rows
    return chained([order.cut(first, first + share + 1), order.cut(0, first + share + 1 - rows)])


def count_batches(rows: int, split: Split, rank: int, elastic: bool) -> int:
    """Return how many batches the rank gets if the epoch has `rows` rows."""
    if elastic and split.drop_last:
        return rows // (split.world * split.batch_size)
    full, rest = divmod(share_size(rows, rank, split.world, split.tail), split.batch_size)
    return full + 1 if rest and not split.drop_last else full


def _padding(rows: int, rank: int, split: Split) -> int:
    if split.tail != "pad":
        return 0
    size = share_size(rows, rank, split.world, "pad")
    return min(max((rank + 1) * size - rows, 0), size)


def _bounds(rows: int, split: Split) -> tuple[Array, Array]:
    """Return where each rank's consecutive share starts, and where it stops after `drop_last`."""
    sizes = np.array([share_size(rows, r, split.world, split.tail) for r in range(split.world)])
    stops = sizes.cumsum()
    return stops - sizes, stops - sizes % split.batch_size if split.drop_last else stops


class Consecutive:
    """The default dealer. Each rank gets one consecutive share of what earlier phases have left."""

    def __init__(self, rows: int, before: Sequence[Phase]) -> None:
        self._rest = Lookup(span(0, rows))
        for phase in before:
            self._rest = Lookup(self._rest.at(self._unconsumed(phase)))

    @property
    def rows(self) -> int:
        """The number of rows that are left for this phase, on all ranks together."""
        return self._rest.rows

    def _unconsumed(self, phase: Phase) -> Ranges:
        starts, stops = _bounds(self.rows, phase.split)
        passed = np.array([phase.passed(rank) for rank in range(phase.split.world)])
        reached = np.minimum(starts + passed * phase.split.batch_size, stops)
        return runs(reached, np.append(starts[1:], self.rows).clip(max=self.rows))

    def share(self, split: Split, rank: int) -> Share:
        own = shard(span(0, self.rows), rank, split.world, split.tail)
        dropped = own.rows % split.batch_size if split.drop_last else 0
        padding = max(_padding(self.rows, rank, split) - dropped, 0)
        return Share(self._rest.at(own.cut(0, own.rows - dropped)), padding, dropped)

    @staticmethod
    def lanes(rows: int, split: Split) -> Array:
        """Return the positions that no shuffle window crosses, if an epoch begins with `split`."""
        return np.unique([0, *np.concatenate(_bounds(rows, split)), rows])


class Elastic:
    """The dealer of `sampler.elastic`, whose global batches are cut from one fixed sequence.

    The order is divided into consecutive lanes, and the sequence takes one row of each in turn.
    Within a global batch the rows are sorted by lane, so that a rank keeps reading the same lanes.
    """

    def __init__(self, rows: int, before: Sequence[Phase], lanes: int) -> None:
        self._end = rows
        self._start = 0
        for phase in before:
            passed = min(phase.passed(rank) for rank in range(phase.split.world))
            taken = passed * phase.split.world * phase.split.batch_size
            self._start = min(self._start + taken, rows)
        self.lanes: Array = np.append(_bounds(rows, Split(lanes, 1, "keep", False))[0], rows)

    @property
    def rows(self) -> int:
        """The number of rows that are left for this phase, on all ranks together."""
        return self._end - self._start

    def _global_batches(self, size: int) -> Ranges:
        count = len(self.lanes) - 1
        cuts = np.append(np.arange(self._start, self._end, size), self._end)
        # Before its row c, the sequence has taken ceil((c - lane) / count) rows of a lane.
        reached = self.lanes[:-1] - (np.arange(count) - cuts[:, None]) // count
        return runs(reached[:-1].ravel(), reached[1:].ravel())

    def share(self, split: Split, rank: int) -> Share:
        size = split.world * split.batch_size
        whole, rest = divmod(self.rows, size)
        starts = np.arange(whole) * size + rank * split.batch_size
        own = Ranges(starts, starts + split.batch_size)
        last = shard(span(whole * size, self.rows), rank, split.world, split.tail)
        batches = Lookup(self._global_batches(size))
        if split.drop_last:
            return Share(batches.at(own), 0, last.rows)
        return Share(batches.at(chained([own, last])), _padding(rest, rank, split), 0)
