"""Shuffle single samples of a source that has too many to list.

The plan then counts positions, in order, and only a task knows which ids stand there.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from dlexp.contracts import IdBatchTask, Read, Task, Work
from dlexp.index import Array
from dlexp.seeding.permutation import Permutation

_SLICE = 8192  # positions turned into ids at a time
_TASK_S, _TASK_BYTES, _FEW = 0.005, 16_000_000, 4


class LazyOrder:
    """One epoch's. `steps` lead from a position to an id, each with the count that it permutes."""

    def __init__(self, steps: Sequence[tuple[Permutation, int]]) -> None:
        self._steps = steps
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

    def task(self, start: int, stop: int) -> IdBatchTask:
        first, ids = self._latest
        if not first <= start <= stop <= first + len(ids):
            end = min(max(start + _SLICE, stop), self._steps[0][1])
            self._latest = first, ids = start, self.ids(np.arange(start, end))
        task = IdBatchTask(start, stop)
        task.ids = ids[start - first : stop - first]
        return task


class LazyTasks:
    """What a `Plan` takes in place of the source, to get the tasks of a `LazyOrder`."""

    def __init__(self, order: LazyOrder, work: Work, batch_size: int) -> None:
        self.order, self._work, self._batch_size = order, work, batch_size

    def _rows(self) -> int:
        """A task's reads are made in turn, so it gets few if they wait. If they are very quick, it
        gets several batches, since handing it to a thread costs as much as one batch does."""
        work, size = self._work, self._batch_size
        if work.delay_s or work.store.local_path("") is None:
            return _FEW
        if not work.read_seconds:  # not known yet, or known only in other processes
            return size
        most = size if work.skip_bad else _TASK_BYTES // (work.source.sample_bytes or 1)
        return max(min(int(_TASK_S / min(work.read_seconds.copy())), most), _FEW)

    def split(self, start: int, stop: int) -> Iterator[Task]:
        """Tasks end where batches do."""
        at, size = start, self._batch_size
        while at < stop:
            rows, begun = self._rows(), (at - start) % size
            rows = rows // size * size if rows >= size and not begun else min(rows, size - begun)
            yield (task := self.order.task(at, min(at + rows, stop)))
            at = task.stop

    def reads(self, task: Task) -> Sequence[Read]:
        return self._work.source.reads(task)
