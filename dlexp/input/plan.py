"""Which ids a rank must deliver in an epoch."""

import math
from collections.abc import Iterator
from time import perf_counter

import numpy as np

from dlexp.contracts import Hooks, IdBatchTask, Ranges, Source, Task
from dlexp.index import Array

_SLICE = 4096  # ranges turned into Python ints at a time


def select(blocks: Ranges, limit: int | None, subset: str, seed: int) -> Ranges:
    """The first `limit` ids, or as many from random blocks, in the order of the index."""
    if limit is None or limit >= blocks.rows:
        return blocks
    if subset == "first":
        return blocks.cut(0, limit)
    order = np.random.default_rng(seed).permutation(len(blocks.starts))
    starts, stops = Ranges(blocks.starts[order], blocks.stops[order]).cut(0, limit)
    return Ranges(np.sort(starts), np.sort(stops))


def share_size(rows: int, rank: int, world: int, tail: str) -> int:
    """How many rows `shard` gives the rank."""
    share, extra = divmod(rows, world)
    if (tail == "keep" and rank < extra) or (tail == "pad" and extra):
        return share + 1
    return share


def shard(order: Ranges, rank: int, world: int, tail: str) -> Ranges:
    """A rank's consecutive share of the order.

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
    head, wrapped = order.cut(first, first + share + 1), order.cut(0, first + share + 1 - rows)
    return Ranges(*(np.concatenate(pair) for pair in zip(head, wrapped, strict=True)))


def ids_of(ranges: Ranges) -> Array:
    lengths = ranges.stops - ranges.starts
    ids: Array = np.repeat(ranges.starts - (lengths.cumsum() - lengths), lengths)
    return ids + np.arange(ranges.rows)


class Plan:
    """An epoch's tasks, handed out as the loader asks for them.

    Past the deadline no new batch is begun. What was handed out is still delivered, so every read
    is on the clock and the audit stays exact.
    """

    def __init__(
        self,
        ranges: Ranges,
        source: Source,
        batch_size: int,
        drop_last: bool = False,
        rank: int = 0,
    ) -> None:
        self.dropped = ranges.rows % batch_size if drop_last else 0
        self.ranges = ranges = ranges.cut(0, ranges.rows - self.dropped) if drop_last else ranges
        self.deadline = math.inf
        self.rows = ranges.rows
        """How many rows are due. The deadline lowers it; a loader that stops asking does not."""
        self.batches = -(-self.rows // batch_size)
        self.rank = rank
        self.was_cut = False
        self.refill_from: list[Ranges] = []
        """If batches that are lost whole must be made up for: where to look for good samples."""
        self.refills: list[Ranges] = []
        """What was then read again."""
        self._source = source
        self._hooks = Hooks.of(source)
        self._batch_size = batch_size

    def due(self) -> Ranges:
        return self.ranges.cut(0, self.rows)

    def overdue(self) -> bool:
        return perf_counter() >= self.deadline

    def cut_short(self, delivered: int) -> None:
        self.rows, self.was_cut = delivered, True

    def __iter__(self) -> Iterator[Task]:
        issued = 0
        for task in self._picked() if self._hooks.task_is_batch else self._split():
            yield task
            rows = task.stop - task.start
            issued += rows
            completes_a_batch = issued % self._batch_size < rows
            if completes_a_batch and self.overdue():
                self.cut_short(issued)
                return

    def _split(self) -> Iterator[Task]:
        divisible, room = self._hooks.divisible, self._batch_size
        for at in range(0, len(self.ranges.starts), _SLICE):
            starts, stops = (edge[at : at + _SLICE].tolist() for edge in self.ranges)
            for start, stop in zip(starts, stops, strict=True):
                while divisible and stop - start >= room:
                    yield from self._source.split(start, start + room)
                    start, room = start + room, self._batch_size
                if start == stop:
                    continue
                room -= stop - start
                yield from self._source.split(start, stop)

    def _picked(self) -> Iterator[Task]:
        ids = ids_of(self.ranges)
        for at in range(0, len(ids), self._batch_size):
            task = IdBatchTask(at, min(at + self._batch_size, len(ids)))
            task.ids = ids[task.start : task.stop].copy()
            yield task
