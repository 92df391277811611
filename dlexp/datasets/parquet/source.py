"""Decode a row group from the byte ranges that were fetched for it."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dlexp.contracts import COLUMN, Bytes, EncodedTable, Ranges, Read, Rows, Scope, Task
from dlexp.datasets.parquet.footer import parse
from dlexp.errors import SampleError
from dlexp.index import Index
from dlexp.memory import typed

_PARSED_FOOTERS = 256


class ParquetSource:
    def __init__(self, index: Index) -> None:
        facts = json.loads(index.arrays["facts"].tobytes())
        schema = pa.ipc.read_schema(pa.py_buffer(index.arrays["schema"]))
        self.index = index
        self.details: dict[str, str] = {}
        self.sample_bytes: int = facts["row_bytes"]
        self._folders = facts["folders"]
        self._types = {field.name: field.type for field in schema}
        # Decided for the whole dataset, so that a column has one form in every batch.
        self._dtypes = {
            name: None if name in facts["with_nulls"] else _dtype(kind)
            for name, kind in self._types.items()
        }
        self._metadata = lru_cache(_PARSED_FOOTERS)(self._parse_metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetSource, (self.index,)

    def _parse_metadata(self, file: int) -> Any:
        start, stop = self.index.arrays["footer_offsets"][file : file + 2]
        return parse(self.index.arrays["footer_bytes"][start:stop].tobytes()).metadata

    def blocks(self) -> Ranges:
        offsets = self.index.arrays["row_offsets"]
        return Ranges(offsets[:-1], offsets[1:])

    def split(self, start: int, stop: int) -> Sequence[Task]:
        """Part of a row group costs as much to read and decode as all of it."""
        return (Task(start, stop),)

    def _group(self, task: Task) -> int:
        """Not `searchsorted`, which would hand the GIL over for a microsecond of work."""
        return bisect_right(self.index.arrays["row_offsets"].data, task.start) - 1

    def reads(self, task: Task) -> Sequence[Read]:
        arrays, group = self.index.arrays, self._group(task)
        key, (first, last) = (
            self.index.key(arrays["groups"][group, 0]),
            arrays["range_offsets"][group : group + 2],
        )
        return [Read(key, *span) for span in arrays["ranges"][first:last].tolist()]

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        group = self._group(task)
        file, number = self.index.arrays["groups"][group].tolist()
        first, last = self.index.arrays["row_offsets"][group : group + 2].tolist()
        folders = self._folders[file]
        stored = [name for name in self._types if name not in folders]
        try:
            fetched = _Fetched([read.offset for read in self.reads(task)], data)
            reader = pq.ParquetFile(fetched, metadata=self._metadata(file), pre_buffer=False)
            table = reader.read_row_group(number, stored, use_threads=False)
            if table.num_rows != last - first:
                raise ValueError(f"it has {table.num_rows} rows, and claims {last - first}")
            table = table.slice(task.start - first, task.stop - task.start)
            rows = self._rows(table, folders)
        except (pa.ArrowException, OSError, ValueError) as error:
            place = f"row group {number} of {self.index.key(file) or 'the file'}"
            raise SampleError(f"Cannot decode {place}: {str(error).strip()}.") from None
        return {"id": np.arange(*task), **rows}

    def keeper(self) -> "ParquetSource":
        return self

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[Rows, int]:
        rows = self.decode(task, data, scope)  # copied, since a slice holds its whole row group
        kept = {
            n: c.copy() if isinstance(c, np.ndarray) else pa.concat_arrays([c])
            for n, c in rows.items()
        }
        return kept, sum(column.nbytes for column in kept.values())

    def finish(self, task: Task, kept: Rows, scope: Scope) -> Rows:
        rows = dict(kept)  # Arrow's arrays cannot be changed
        for name, column in kept.items():
            if isinstance(column, np.ndarray):
                rows[name] = typed(scope.buffer, column.shape, column.dtype)
                rows[name][...] = column
        return rows

    def _rows(self, table: Any, folders: dict[str, Any] | None = None) -> Rows:
        found = dict(zip(table.column_names, table.columns, strict=True))
        for name, value in (folders or {}).items():
            found[name] = pa.chunked_array([pa.repeat(value, table.num_rows)])
        rows = {}
        for name, kind in self._types.items():
            column = found[name] if found[name].type == kind else found[name].cast(kind)
            whole = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            rows[COLUMN + name] = _converted(whole, self._dtypes[name])
        return rows

    def encoded(self) -> EncodedTable:
        keys = [self.index.key(file) for file in range(len(self._folders))]
        return EncodedTable(keys, list(self._types), self._rows)


def _dtype(kind: Any) -> Any:
    """The NumPy type that holds this Arrow type's values and loses nothing, if there is one."""
    if pa.types.is_fixed_size_list(kind):
        return _dtype(kind.value_type)
    plain = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if not plain:
        return None
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(bool if kind.bit_width == 1 else f"{letter}{kind.bit_width // 8}")


def _converted(array: Any, dtype: Any) -> Any:
    """As NumPy, which becomes a tensor. It stays Arrow if it has nulls that no footer told of."""
    if dtype is None or array.null_count:
        return array
    if isinstance(array, pa.FixedSizeListArray):
        values = _converted(array.flatten(), dtype)
        if not isinstance(values, np.ndarray):
            return array
        return values.reshape(len(array), array.type.list_size, *values.shape[1:])
    if dtype.kind == "b":
        return array.to_numpy(zero_copy_only=False, writable=True)
    # Not `to_numpy`, whose result is read-only.
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    return values if values.flags.writeable else values.copy()


class _Fetched:
    """A file, as pyarrow sees it, of which only the fetched ranges exist."""

    closed = False

    def __init__(self, offsets: list[int], data: Sequence[Bytes]) -> None:
        self._offsets = offsets
        self._data = [memoryview(part) for part in data]
        self._size = offsets[-1] + len(data[-1]) if data else 0
        self._at = 0

    def seek(self, offset: int, whence: int = 0) -> None:
        self._at = offset + (0, self._at, self._size)[whence]

    def tell(self) -> int:
        return self._at

    def read_buffer(self, length: int) -> memoryview:
        part = bisect_right(self._offsets, self._at) - 1
        if part < 0:
            raise OSError(f"byte {self._at} is outside its columns")
        start = self._at - self._offsets[part]
        self._at += length
        return self._data[part][start : start + length]

    read = read_buffer

    def close(self) -> None:
        self.closed = True
