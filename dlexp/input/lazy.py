"""Shuffle single samples of a source that has too many to list.

The plan then counts positions, in order, and only a task knows which ids stand there.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from dlexp.contracts import IdBatchTask, Read, Source, Task
from dlexp.index import Array
from dlexp.permutation import Permutation

_SLICE = 8192  # positions turned into ids at a time


class LazyOrder:
    """One epoch's. A `Plan` takes it in place of the source."""

    divisible = True

    def __init__(
        self, source: Source, steps: Sequence[tuple[Permutation, int]], task_rows: int
    ) -> None:
        """`steps` lead from a position to an id, each with the count that it permutes."""
        self._source, self._steps, self._task_rows = source, steps, task_rows
        self._latest: tuple[int, Array] = -1, np.zeros(0)

    def ids(self, positions: Array) -> Array:
        for permutation, _ in self._steps:
            positions = permutation(positions)
        return positions

    def positions(self, ids: Array) -> Array:
        """Return where the ids stand, and -1 for one that is not in the epoch."""
        ids, known = ids.copy(), np.ones(len(ids), bool)
        for permutation, count in reversed(self._steps):
            known &= (ids >= 0) & (ids < count)
            ids[known] = permutation.inverse(ids[known])
        return np.where(known, ids, -1)

    def split(self, start: int, stop: int) -> Iterator[Task]:
        while start < stop:
            first, ids = self._latest
            if not first <= start < first + len(ids):
                first = start
                ids = self.ids(np.arange(first, min(first + _SLICE, self._steps[0][1])))
                self._latest = first, ids
            task = IdBatchTask(start, min(stop, start + self._task_rows, first + len(ids)))
            task.ids = ids[task.start - first : task.stop - first]
            yield task
            start = task.stop

    def reads(self, task: Task) -> Sequence[Read]:
        return self._source.reads(task)
