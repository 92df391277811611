"""Sample i of a file is `seq_len + 1` of its tokens, from `i * seq_len` on."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from dlexp.batching import StackedRows
from dlexp.contracts import (
    Batch,
    Bytes,
    IdBatchTask,
    Ranges,
    Read,
    Rows,
    Scattered,
    Scope,
    Source,
    Task,
)
from dlexp.index import Index
from dlexp.tally import Tally

_READ_BYTES = 1 << 19


class _CountTokens(StackedRows):
    def finish(self, batch: Batch, tally: Tally) -> Batch:
        """A sample's last token is only a target, and the next sample's first."""
        rows, length = batch["tokens"].shape
        tally.amounts["tokens"] += rows * (length - 1)
        return batch


class TokenSource(Source):
    divisible = True
    reads_singly = True
    batching = _CountTokens()

    def __init__(self, index: Index, seq_len: int) -> None:
        facts = json.loads(index.arrays["facts"].tobytes())
        self._index, self._seq_len, self._dtype = index, seq_len, np.dtype(facts["dtype"])
        self._firsts, self._offsets = index.arrays["firsts"], index.arrays["offset"]
        self._stride = seq_len * self._dtype.itemsize
        self.details = {"format": " and ".join(facts["formats"]), "token type": facts["dtype"]}
        self.sample_bytes = 8 * (seq_len + 1)

    def __reduce__(self) -> tuple[object, ...]:
        return TokenSource, (self._index, self._seq_len)

    def blocks(self) -> Ranges:
        return Ranges(self._firsts[:-1], self._firsts[1:])

    def split(self, start: int, stop: int) -> Iterator[Task]:
        step = max(_READ_BYTES // self._stride, 1)
        return (Task(at, min(at + step, stop)) for at in range(start, stop, step))

    def reads(self, task: Task) -> Sequence[Read]:
        single = isinstance(task, IdBatchTask)
        ids = task.ids if isinstance(task, IdBatchTask) else np.array([task.start])
        files = self._firsts.searchsorted(ids, "right") - 1
        offsets = self._offsets[files] + (ids - self._firsts[files]) * self._stride
        length = self._stride * (1 if single else task.stop - task.start) + self._dtype.itemsize
        used = np.array(sorted(set(files.tolist())))
        keys = [*map(self._index.key, used.tolist())]
        return Scattered(keys, used.searchsorted(files), offsets, length)

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        stored = data[0] if len(data) == 1 else b"".join(data)
        size, tokens = self._dtype.itemsize, scope.empty("tokens", (self._seq_len + 1,), np.int64)
        if isinstance(task, IdBatchTask):
            ids, stride = task.ids.copy(), self._stride + size
        else:
            ids, stride = np.arange(*task), self._stride
        tokens[...] = np.ndarray(tokens.shape, self._dtype, stored, 0, (stride, size))
        return {"id": ids, "tokens": tokens}
