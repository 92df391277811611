"""A run of tasks, and the memory that their rows are decoded into side by side."""

import threading
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from dlexp.contracts import Rows, Task
from dlexp.index import Array
from dlexp.loaders.batcher import Piece
from dlexp.loaders.columns import is_arrow, join
from dlexp.memory import BufferPool, typed
from dlexp.tally import Tally

_POOLED_FROM = 64_000  # bytes; malloc reuses smaller blocks by itself


class Chunk:
    """Threads fill different tasks of it at once. `done` is set when all are finished."""

    def __init__(self, tasks: list[Task], pool: BufferPool) -> None:
        self.tasks = tasks
        self.done = threading.Event()
        self.errors: dict[int, BaseException] = {}
        self.unread = set(range(len(tasks)))
        self.unfinished = set(self.unread)
        self._offsets = [0, *accumulate(task.stop - task.start for task in tasks)]
        self._pool = pool
        self._lock = threading.Lock()
        self._columns: dict[str, Array] = {}
        self._rows: list[Rows | None] = [None] * len(tasks)
        self._in_place = True

    def slot(self, position: int, name: str, shape: tuple[int, ...], dtype: Any) -> Array | None:
        """The task's rows of a column, or None if an earlier task gave that column another form."""
        column = self._columns.get(name)
        if column is None:
            with self._lock:
                if name not in self._columns:
                    self._columns[name] = typed(self.buffer, (self._offsets[-1], *shape), dtype)
                column = self._columns[name]
        if column.shape[1:] != shape or column.dtype != dtype:
            return None
        return column[self._offsets[position] : self._offsets[position + 1]]

    def buffer(self, size: int) -> Array:
        return np.empty(size, np.uint8) if size < _POOLED_FROM else self._pool.take(size)

    def put(self, position: int, rows: Rows, lent: dict[str, Array]) -> None:
        """Take a task's rows, copying in those columns that were not decoded in place."""
        if len(self.tasks) > 1:
            for name, column in rows.items():
                if column is not lent.get(name):
                    rows[name] = self._copy_in(position, name, column)
        self._rows[position] = rows

    def _copy_in(self, position: int, name: str, column: Any) -> Any:
        if is_arrow(column):
            self._in_place = False
            return column
        try:
            array = column.numpy() if isinstance(column, torch.Tensor) else column
        except TypeError:  # a type that NumPy lacks, such as bfloat16
            slot = None
        else:
            slot = self.slot(position, name, array.shape[1:], array.dtype)
        if slot is None or len(slot) != len(array):  # never let NumPy broadcast a missing row
            self._in_place = False
            return column
        slot[...] = array
        return slot

    def finish(self, position: int) -> None:
        self.unfinished.discard(position)
        if not self.unfinished:
            self.done.set()

    def piece(self) -> Piece:
        """Hand the rows over, and keep no reference to their memory."""
        if self.errors:
            raise self.errors[min(self.errors)]
        columns, self._columns = self._columns, {}
        parts, self._rows = [rows for rows in self._rows if rows], []
        if self._in_place and len(parts) == len(self.tasks) > 1:
            return Piece({name: columns[name] for name in parts[0]}, self._offsets[-1])
        return Piece(join(parts) if parts else None, self._offsets[-1])


class ChunkScope:
    """The `Scope` of one task of a chunk."""

    __slots__ = ("_chunk", "_position", "epoch", "lent", "tally")

    def __init__(self, chunk: Chunk, position: int, epoch: int, tally: Tally) -> None:
        self._chunk = chunk
        self._position = position
        self.epoch = epoch
        self.tally = tally
        self.lent: dict[str, Array] = {}

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        slot = self._chunk.slot(self._position, name, shape, dtype)
        if slot is None:
            start, stop = self._chunk.tasks[self._position]
            return np.empty((stop - start, *shape), dtype)
        self.lent[name] = slot
        return slot

    def buffer(self, size: int) -> Array:
        return self._chunk.buffer(size)
