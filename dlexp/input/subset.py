"""A random subset of rows, from a source that decodes many rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dlexp.contracts import (
    Batching,
    Bytes,
    Cacheable,
    CacheableDecode,
    Hooks,
    IdBatchTask,
    PlainScope,
    Ranges,
    Read,
    Rows,
    Scope,
    Source,
    Streamed,
    Streams,
    StreamsInScope,
    Task,
    offered,
)
from dlexp.index import Array


class _StreamedPicks(IdBatchTask, Streamed):  # type: ignore[misc]  # both are the same tuple
    pass


@dataclass(frozen=True)
class RandomRows:
    """A `Source` of the chosen rows. Each of its blocks holds those of one block of the whole.

    Its blocks and tasks count positions in `ids`, so a row group is still decoded once. The rows
    that it returns, and the `ids` of its tasks, are the ids of the whole dataset.
    """

    whole: Source
    ids: Array
    """Ascending."""

    @staticmethod
    def choose(whole: Source, count: int, seed: int) -> "RandomRows":
        blocks = whole.blocks()
        rows = np.sort(np.random.default_rng(seed).choice(blocks.rows, count, replace=False))
        ends = (blocks.stops - blocks.starts).cumsum()
        block = ends.searchsorted(rows, "right")
        kind = _CacheableRows if Hooks.of(whole).cacheable else RandomRows
        return kind(whole, np.sort(blocks.stops[block] - (ends[block] - rows)))

    @property
    def details(self) -> dict[str, str]:
        return {**self.whole.details, "subset": "rows"}

    @property
    def sample_bytes(self) -> int | None:
        return self.whole.sample_bytes

    def blocks(self) -> Ranges:
        starts, stops = (self.ids.searchsorted(edge) for edge in self.whole.blocks())
        return Ranges(starts[stops > starts], stops[stops > starts])

    def split(self, start: int, stop: int) -> Iterable[Task]:
        for part in self.whole.split(*self._around(Task(start, stop))):
            kind = _StreamedPicks if isinstance(part, Streamed) else IdBatchTask
            task = kind(*self.ids.searchsorted(part).tolist())
            task.ids = self.ids[task.start : task.stop]
            if len(task.ids):
                yield task

    def _around(self, task: Task) -> Task:
        """The whole's task from the first chosen row to the last."""
        return Task(self.ids.item(task.start), self.ids.item(task.stop - 1) + 1)

    def reads(self, task: Task) -> Sequence[Read]:
        return self.whole.reads(self._around(task))

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        around = self._around(task)
        return self._chosen(task, self.whole.decode(around, data, _apart(around, scope)))

    @property
    def stream_parts(self) -> int:
        streams = offered(self.whole, Streams)
        return streams.stream_parts if streams else 1

    @property
    def batching(self) -> Batching | None:
        return Hooks.of(self.whole).batching

    usual_window = None

    def stream(
        self, task: Task, part: int, parts: int, fetch: Callable[[Read], Bytes]
    ) -> Iterator[Rows]:
        pieces = cast(Streams, self.whole).stream(self._around(task), part, parts, fetch)
        return self._among(task, pieces)

    @property
    def stream_in(self) -> Callable[[Task, Scope, Callable[[Read], Bytes]], Iterator[Rows]]:
        """`StreamsInScope.stream_in`. It is absent unless the whole has it."""
        whole = cast(StreamsInScope, self.whole).stream_in
        return lambda task, scope, fetch: self._among(task, whole(self._around(task), scope, fetch))

    def _among(self, task: Task, pieces: Iterator[Rows]) -> Iterator[Rows]:
        chosen = self.ids[task.start : task.stop]
        for rows in pieces:
            yield _taken(rows, np.flatnonzero(np.isin(rows["id"], chosen)))

    def _chosen(self, task: Task, rows: Rows) -> Rows:
        return _taken(rows, self.ids[task.start : task.stop] - self.ids[task.start])


def _taken(rows: Rows, places: Array) -> Rows:
    from dlexp.batching.columns import take  # it imports torch

    return take(rows, places)


def _apart(task: Task, scope: Scope) -> Scope:
    """The loader's memory has room for the chosen rows only."""
    return PlainScope(scope.epoch, scope.tally, task.stop - task.start)


class _CacheableRows(RandomRows):
    def keeper(self) -> CacheableDecode:
        return _RowKeeper(self, cast(Cacheable, self.whole).keeper())


@dataclass(frozen=True)
class _RowKeeper:
    subset: RandomRows
    whole: CacheableDecode

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[Any, int]:
        around = self.subset._around(task)
        return self.whole.keep(around, data, _apart(around, scope))

    def finish(self, task: Task, kept: Any, scope: Scope) -> Rows:
        around = self.subset._around(task)
        return self.subset._chosen(task, self.whole.finish(around, kept, _apart(around, scope)))
