"""Which ids a rank must deliver in an epoch."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from dlexp.contracts import IdBatchTask, Piece, Ranges, Redrawn, Source, Task
from dlexp.index import Array
from dlexp.input.dealing import shard as shard
from dlexp.input.dealing import share_size as share_size
from dlexp.input.lazy import LazyTasks
from dlexp.input.ranges import ids_of as ids_of
from dlexp.tally import Tally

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


@dataclass
class Irregulars:
    """Where a pass departs from one new sample in each row. Rows and steps count from its start.

    The thread that cuts the batches adds to this before it hands over the batch in question.
    """

    padding: set[int] = field(default_factory=set)
    """The planned rows that repeat another rank's."""
    holes: list[range] = field(default_factory=list)
    """The planned rows that were skipped."""
    lost: set[int] = field(default_factory=set)
    """The steps that have no batch, since all their rows were skipped."""
    stand_ins: dict[int, Array] = field(default_factory=dict)
    """The steps that got other samples for that reason, with the ids of those."""

    @property
    def repeated(self) -> list[int]:
        return [sample for ids in self.stand_ins.values() for sample in ids.tolist()]

    def mask(self, step: int, rows: int, batch_size: int) -> Array:
        """Return which rows of a step's batch are repeats."""
        planned = range(step * batch_size, (step + 1) * batch_size)
        if step in self.stand_ins or not any(row in self.padding for row in planned):
            return np.full(rows, step in self.stand_ins)
        near = [hole for hole in self.holes if hole.start < planned.stop and hole.stop > planned[0]]
        kept = [row for row in planned if not any(row in hole for hole in near)]
        return np.array([row in self.padding for row in kept[:rows]])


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
        lazy: LazyTasks | None = None,
    ) -> None:
        self.dropped = ranges.rows % batch_size if drop_last else 0
        self.ranges = ranges = ranges.cut(0, ranges.rows - self.dropped) if drop_last else ranges
        """What is read."""
        self.deadline = math.inf
        self.rows = ranges.rows
        """How many rows are to be read. The deadline lowers it; a loader that stops does not."""
        self.kept = self.rows
        """How many rows of `ranges` go into batches: a window may hold other ranks' rows too."""
        self.rank = rank
        self.world = 1
        """Set for a loader that shards itself."""
        self.was_cut = False
        self.first_step = 0
        """How many of the rank's batches came before this plan's first."""
        self.epoch_of_step: Callable[[int], int] | None = None
        """If ids recur within the epoch: what each step's random draws take as their epoch."""
        self.arrange: Callable[[Iterable[Piece], Tally], Iterator[Piece]] | None = None
        """See `Arranged`."""
        self.interleaved: Callable[[Array], Array] | None = None
        """If `kept` is not all of `ranges`: gives the ids that are due, from the skipped ones."""
        self.stand_in: Callable[[int, int, Tally], Piece] | None = None
        """If a batch that is lost whole must be made up for: gives a step's other rows."""
        self.irregulars = Irregulars()
        self.padded_ids: Array | None = None
        """Under a loader that places rows in its own way: the ids that repeat another rank's."""
        self.lazy = lazy
        """If there is one, `ranges` hold its positions, and only the tasks have ids."""
        self._source = lazy or source
        self._task_is_batch, self._divisible = source.task_is_batch, source.divisible
        self._batch_size = batch_size

    @property
    def batches(self) -> int:
        return -(-self.kept // self._batch_size)

    def due(self) -> Ranges:
        return self.ranges.cut(0, self.rows)

    def overdue(self) -> bool:
        return perf_counter() >= self.deadline

    def cut_short(self, delivered: int) -> None:
        self.rows, self.was_cut = delivered, True

    def __iter__(self) -> Iterator[Task]:
        issued = 0
        for task in self._picked() if self._task_is_batch else self._split():
            if self.epoch_of_step:
                step = self.first_step + issued // self._batch_size
                task = task if isinstance(task, Redrawn) else Redrawn(*task)
                task.epoch = self.epoch_of_step(step)
            yield task
            rows = task.stop - task.start
            issued += rows
            completes_a_batch = issued % self._batch_size < rows
            if completes_a_batch and self.overdue():
                self.cut_short(issued)
                return

    def _split(self) -> Iterator[Task]:
        divisible, room = self._divisible and not self.lazy, self._batch_size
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
        ids, size = ids_of(self.ranges), self._batch_size
        for step, at in enumerate(range(0, len(ids), size), self.first_step):
            own = ids[at : at + size].copy()
            task = IdBatchTask(step * size, step * size + len(own))
            task.ids = own
            yield task
