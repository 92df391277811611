"""Sample i of a token file is `seq_len + 1` of its tokens, from `i * seq_len` on."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dlexp.contracts import Bytes, IdBatchTask, Ranges, Read, Scattered, Scope, Task
from dlexp.fields import Values
from dlexp.formats.base import Format
from dlexp.index import Index

_READ_BYTES = 1 << 19


class TokenFiles(Format):
    """Reads consecutive samples as one range, and shuffled ones as one call of many ranges."""

    reads_singly = True
    joins_tasks = False

    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        super().__init__(index, facts)
        listed = json.loads(index.arrays["facts"].tobytes())
        self._seq_len, self._dtype = listed["seq_len"], np.dtype(listed["dtype"])
        self._firsts, self._offsets = index.arrays["firsts"], index.arrays["offset"]
        # Neighbouring samples share one token, unless each is a row of a 2-D array.
        self._overlap = 0 if listed.get("by_row") else self._dtype.itemsize
        self._stride = (self._seq_len + 1) * self._dtype.itemsize - self._overlap
        self.details = {"format": " and ".join(listed["formats"]), "token type": listed["dtype"]}

    def blocks(self) -> Ranges:
        return Ranges(self._firsts[:-1], self._firsts[1:])

    def split(self, start: int, stop: int, most: int) -> Iterator[Task]:
        step = max(_READ_BYTES // self._stride, 1)
        return (Task(at, min(at + step, stop)) for at in range(start, stop, step))

    def reads(self, task: Task) -> Sequence[Read]:
        single = isinstance(task, IdBatchTask)
        ids = task.ids if isinstance(task, IdBatchTask) else np.array([task.start])
        files = self._firsts.searchsorted(ids, "right") - 1
        offsets = self._offsets[files] + (ids - self._firsts[files]) * self._stride
        length = self._stride * (1 if single else task.stop - task.start) + self._overlap
        used = np.array(sorted(set(files.tolist())))
        keys = [*map(self.index.key, used.tolist())]
        return Scattered(keys, used.searchsorted(files), offsets, length)

    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        """Return the samples as a view of `data`. Consecutive ones overlap by one token."""
        stored = data[0] if len(data) == 1 else b"".join(data)
        size, shape = self._dtype.itemsize, (task.stop - task.start, self._seq_len + 1)
        stride = self._stride + self._overlap if isinstance(task, IdBatchTask) else self._stride
        return {"tokens": np.ndarray(shape, self._dtype, stored, 0, (stride, size))}
