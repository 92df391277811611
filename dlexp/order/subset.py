"""A random subset of rows, from a source that decodes many rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlexp.contracts import (
    Bytes,
    Fetch,
    IdBatchTask,
    Keeper,
    PlainScope,
    Ranges,
    Read,
    Rows,
    Scope,
    Source,
    SourceWrapper,
    Streamed,
    Task,
    keeper_of,
)
from dlexp.index import Array


class _StreamedPicks(IdBatchTask, Streamed):  # type: ignore[misc]  # both are the same tuple
    pass


class RandomRows(SourceWrapper):
    """A source of `count` random rows of another. Each block holds the rows of one inner block.

    Its blocks and tasks count positions in `ids`, so a row group is still decoded only once. The
    rows that it returns, and the `ids` of its tasks, have the ids of the whole dataset.
    """

    def __init__(self, inner: Source, count: int, seed: int) -> None:
        super().__init__(inner)
        blocks = inner.blocks()
        rows = np.sort(np.random.default_rng(seed).choice(blocks.rows, count, replace=False))
        ends = (blocks.stops - blocks.starts).cumsum()
        block = ends.searchsorted(rows, "right")
        self.ids: Array = np.sort(blocks.stops[block] - (ends[block] - rows))
        self.details = {**inner.details, "subset": "rows"}

    def blocks(self) -> Ranges:
        starts, stops = (self.ids.searchsorted(edge) for edge in self.inner.blocks())
        return Ranges(starts[stops > starts], stops[stops > starts])

    def split(self, start: int, stop: int) -> Iterable[Task]:
        for part in self.inner.split(*self._around(Task(start, stop))):
            kind = _StreamedPicks if isinstance(part, Streamed) else IdBatchTask
            task = kind(*self.ids.searchsorted(part).tolist())
            task.ids = self.ids[task.start : task.stop]
            if len(task.ids):
                yield task

    def _around(self, task: Task) -> Task:
        """Return the inner source's task from the first chosen row to the last."""
        return Task(self.ids.item(task.start), self.ids.item(task.stop - 1) + 1)

    def reads(self, task: Task) -> Sequence[Read]:
        return self.inner.reads(self._around(task))

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        around = self._around(task)
        return self._chosen(task, self.inner.decode(around, data, _apart(around, scope)))

    def stream_rows(
        self, task: Task, part: int, parts: int, scope: Scope, fetch: Fetch
    ) -> Iterator[Rows]:
        chosen = self.ids[task.start : task.stop]
        for rows in self.inner.stream_rows(self._around(task), part, parts, scope, fetch):
            yield _taken(rows, np.flatnonzero(np.isin(rows["id"], chosen)))

    def keeper(self) -> Keeper | None:
        keeper = keeper_of(self.inner)
        return _RowKeeper(self, keeper) if keeper else None

    def _chosen(self, task: Task, rows: Rows) -> Rows:
        return _taken(rows, self.ids[task.start : task.stop] - self.ids[task.start])


def _taken(rows: Rows, places: Array) -> Rows:
    from dlexp.columns import take  # it imports torch

    return take(rows, places)


def _apart(task: Task, scope: Scope) -> Scope:
    """Return a scope of fresh memory, since the loader's has room for the chosen rows only."""
    return PlainScope(scope.epoch, scope.tally, task.stop - task.start)


@dataclass(frozen=True)
class _RowKeeper(Keeper):
    subset: RandomRows
    inner: Keeper

    def version(self) -> object:
        return self.inner.version()

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[Any, int]:
        around = self.subset._around(task)
        return self.inner.keep(around, data, _apart(around, scope))

    def finish(self, task: Task, kept: Any, scope: Scope) -> Rows:
        around = self.subset._around(task)
        return self.subset._chosen(task, self.inner.finish(around, kept, _apart(around, scope)))
