"""A run of tasks, and the memory that their rows are decoded into side by side."""

import threading
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from dlexp.contracts import Rows, Streamed, Task
from dlexp.index import Array
from dlexp.loaders.batcher import Piece, deferred
from dlexp.loaders.columns import is_arrow, join
from dlexp.memory import BufferPool, typed
from dlexp.tally import Tally

POOLED_FROM = 64_000  # bytes; malloc reuses smaller blocks by itself


class Chunk:
    """Threads fill different spans of its tasks at once. `done` is set when all are finished."""

    def __init__(self, tasks: list[Task], pool: BufferPool) -> None:
        self.tasks = tasks
        self.done = threading.Event()
        self.errors: dict[int, BaseException] = {}
        self.unread = set(range(len(tasks)))
        self.unfinished = set(self.unread)
        self.offsets = [0, *accumulate([stop - start for start, stop in tasks])]
        self._pool = pool
        self._lock = threading.Lock()
        self._columns: dict[str, Array] = {}
        self._rows: dict[int, Rows] = {}
        self._in_place = True

    def slot(self, span: range, name: str, shape: tuple[int, ...], dtype: Any) -> Array | None:
        """The span's rows of a column, or None if an earlier task gave that column another form."""
        column = self._columns.get(name)
        if column is None:
            with self._lock:
                if name not in self._columns:
                    self._columns[name] = typed(self.buffer, (self.offsets[-1], *shape), dtype)
                column = self._columns[name]
        if column.shape[1:] != shape or column.dtype != dtype:
            return None
        return column[self.offsets[span.start] : self.offsets[span.stop]]

    def buffer(self, size: int) -> Array:
        return np.empty(size, np.uint8) if size < POOLED_FROM else self._pool.take(size)

    def put(self, span: range, rows: Rows, lent: dict[str, Array]) -> None:
        """Take a span's rows, copying in those columns that were not decoded in place."""
        if len(span) < len(self.tasks):
            for name, column in rows.items():
                if column is not lent.get(name):
                    rows[name] = self._copy_in(span, name, column)
        self._rows[span.start] = rows

    def _copy_in(self, span: range, name: str, column: Any) -> Any:
        if is_arrow(column):
            self._in_place = False
            return column
        try:
            array = column.numpy() if isinstance(column, torch.Tensor) else column
        except TypeError:  # a type that NumPy lacks, such as bfloat16
            slot = None
        else:
            slot = self.slot(span, name, array.shape[1:], array.dtype)
        if slot is None or len(slot) != len(array):  # never let NumPy broadcast a missing row
            self._in_place = False
            return column
        slot[...] = array
        return slot

    def finish(self, span: range) -> None:
        self.unfinished.difference_update(span)
        if not self.unfinished:
            self.done.set()

    def piece(self) -> Piece:
        """Hand the rows over, and keep no reference to their memory."""
        if isinstance(self.tasks[0], Streamed):
            return deferred(self.tasks[0])
        if self.errors:
            raise self.errors[min(self.errors)]
        columns, self._columns = self._columns, {}
        parts, self._rows = [self._rows[at] for at in sorted(self._rows)], {}
        planned = self.offsets[-1]
        if self._in_place and len(parts) > 1 and sum(len(p["id"]) for p in parts) == planned:
            return Piece({name: columns[name] for name in parts[0]}, planned)
        return Piece(join(parts) if parts else None, planned)


class ChunkScope:
    """The `Scope` of a span of a chunk's tasks."""

    __slots__ = ("_chunk", "_span", "epoch", "lent", "tally")

    def __init__(self, chunk: Chunk, span: range, epoch: int, tally: Tally) -> None:
        self._chunk = chunk
        self._span = span
        self.epoch = epoch
        self.tally = tally
        self.lent: dict[str, Array] = {}

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        slot = self._chunk.slot(self._span, name, shape, dtype)
        if slot is None:
            offsets = self._chunk.offsets
            return np.empty((offsets[self._span.stop] - offsets[self._span.start], *shape), dtype)
        self.lent[name] = slot
        return slot

    def buffer(self, size: int) -> Array:
        return self._chunk.buffer(size)
