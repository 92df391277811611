"""Hold a run of tasks, and the memory into which their rows are decoded side by side."""

import threading
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from dlexp.columns import is_dense, join
from dlexp.contracts import Piece, Rows, Streamed, Task
from dlexp.index import Array
from dlexp.loaders.streaming import deferred
from dlexp.runtime.memory import BufferPool, typed
from dlexp.tally import Tally, live

POOLED_FROM = 64_000  # bytes; malloc reuses smaller blocks by itself


class Chunk:
    """A run of tasks, usually one batch, whose rows several threads fill in at once.

    Each thread works on its own positions in `tasks`, so only making a column takes the lock.
    `unread`, `unfinished` and `errors` change by single operations, which the GIL makes atomic:
    copy one before iterating over it. The thread that finishes last sets `done`. After that only
    the consumer touches the chunk, and `piece` passes its memory on. The memory returns to the pool
    when the last tensor over it is gone.
    """

    def __init__(self, tasks: list[Task], pool: BufferPool) -> None:
        self.tasks = tasks
        self.done = threading.Event()
        self.errors: dict[int, BaseException] = {}
        self.unread = set(range(len(tasks)))
        self.reading: dict[int, Array] = {}
        """This maps the first position of each call that reads several tasks to its count of
        finished reads. A stall is then blamed on the right file."""
        self.unfinished = set(self.unread)
        self.offsets = [0, *accumulate([stop - start for start, stop in tasks])]
        self.held: list[Any] | None = None
        """The decoding jobs that are held back, or None once the chunk may be decoded."""
        self.remarks: list[Tally] = []
        """The notices and skipped samples of the chunk's tasks, which are reported on delivery."""
        self._pool = pool
        self._lock = threading.Lock()
        self._columns: dict[str, Array] = {}
        self._rows: dict[int, Rows] = {}
        self._apart: set[str] = set()
        """The names of the columns that have rows outside the chunk's memory."""

    def slot(self, positions: range, name: str, shape: tuple[int, ...], dtype: Any) -> Array | None:
        """Return a column's rows for these tasks, or None if it has another shape or type."""
        column = self._columns.get(name)
        if column is None:
            with self._lock:
                if name not in self._columns:
                    self._columns[name] = typed(self.buffer, (self.offsets[-1], *shape), dtype)
                column = self._columns[name]
        if column.shape[1:] != shape or column.dtype != dtype:
            return None
        return column[self.offsets[positions.start] : self.offsets[positions.stop]]

    def buffer(self, size: int) -> Array:
        return np.empty(size, np.uint8) if size < POOLED_FROM else self._pool.take(size)

    def put(self, positions: range, rows: Rows, lent: dict[str, Array]) -> None:
        """Take these tasks' rows, and copy in the columns that were not decoded in place."""
        if len(positions) < len(self.tasks):
            for name, column in rows.items():
                if column is not lent.get(name):
                    rows[name] = self._copy_in(positions, name, column)
        self._rows[positions.start] = rows

    def _copy_in(self, positions: range, name: str, column: Any) -> Any:
        if not is_dense(column):
            self._apart.add(name)
            return column
        try:
            array = column.numpy() if isinstance(column, torch.Tensor) else column
        except TypeError:  # a type that NumPy lacks, such as bfloat16
            slot = None
        else:
            slot = self.slot(positions, name, array.shape[1:], array.dtype)
        if slot is None or len(slot) != len(array):  # never let NumPy broadcast a missing row
            self._apart.add(name)
            return column
        slot[...] = array
        return slot

    def mark_done(self, positions: range) -> None:
        """Record that these tasks are finished, and set `done` after the last."""
        if not isinstance(self.tasks[0], Streamed):
            rows = self.offsets[positions.stop] - self.offsets[positions.start]
            live.counters()[live.DECODED] += rows
        self.unfinished.difference_update(positions)
        if not self.unfinished:
            self.done.set()

    def keep_remarks(self, tally: Tally) -> None:
        """Move a thread's notices and skipped samples here, so that they travel with the rows."""
        if tally.notices or tally.skipped:
            self.remarks.append(tally.take_remarks())

    def piece(self, total: Tally) -> Piece:
        """Hand the rows over and add the remarks to `total`. Keep no reference to their memory."""
        for remarks in self.remarks:
            total.add(remarks)
        if isinstance(self.tasks[0], Streamed):
            return deferred(self.tasks[0])
        if self.errors:
            raise self.errors[min(self.errors)]
        columns, self._columns = self._columns, {}
        parts, self._rows = [self._rows[at] for at in sorted(self._rows)], {}
        planned = self.offsets[-1]
        if len(parts) > 1 and sum(len(p["id"]) for p in parts) == planned:
            if self._apart:
                columns |= join([{name: p[name] for name in ("id", *self._apart)} for p in parts])
            return Piece({name: columns[name] for name in parts[0]}, planned)
        return Piece(join(parts) if parts else None, planned)


class ChunkScope:
    """The `Scope` for some of a chunk's tasks. `lent` holds the columns that it has handed out."""

    __slots__ = ("_chunk", "_positions", "epoch", "lent", "tally")

    def __init__(self, chunk: Chunk, positions: range, epoch: int, tally: Tally) -> None:
        self._chunk = chunk
        self._positions = positions
        self.epoch = epoch
        self.tally = tally
        self.lent: dict[str, Array] = {}

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        slot = self._chunk.slot(self._positions, name, shape, dtype)
        if slot is None:
            offsets = self._chunk.offsets
            return np.empty(
                (offsets[self._positions.stop] - offsets[self._positions.start], *shape), dtype
            )
        self.lent[name] = slot
        return slot

    def buffer(self, size: int) -> Array:
        return self._chunk.buffer(size)
