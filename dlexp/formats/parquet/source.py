"""Decode a row group from the byte ranges that were fetched for it."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dlexp.contracts import (
    COLUMN,
    Bytes,
    EncodedTable,
    Fetch,
    Keeper,
    Ranges,
    Read,
    Rows,
    Scope,
    Source,
    Streamed,
    Task,
)
from dlexp.errors import SampleError
from dlexp.formats.parquet.files import Fetched, OnDemand
from dlexp.formats.parquet.footer import parse
from dlexp.formats.parquet.strings import strings_exceed
from dlexp.index import Index
from dlexp.runtime.memory import typed

_PARSED_FOOTERS = 256
# Of a row group that is streamed: a piece, the buffers of all its columns, and the shuffle window.
_PIECE_BYTES, _PIECE_ROWS, _BUFFER_BYTES, _WINDOW_BYTES = 16 << 20, 65_536, 64 << 20, 128 << 20


class _Footer(NamedTuple):
    metadata: Any
    string_leaves: list[int]
    """Of the chosen columns."""


class ParquetSource(Source, Keeper):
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
            name: None if name in facts["with_nulls"] else numpy_type(kind)
            for name, kind in self._types.items()
        }
        self._footer = lru_cache(_PARSED_FOOTERS)(self._parse_footer)
        self._max_group_bytes = facts["max_group_bytes"]
        self._checked: set[int] = set()
        """The row groups whose strings are known to fit that."""
        self._streamed = index.arrays["group_bytes"] > facts["stream_group_bytes"]
        self.stream_parts = len(self._types)
        self.usual_window = None
        if self._streamed.any():
            self.usual_window = max(_WINDOW_BYTES // self.sample_bytes, 2)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetSource, (self.index,)

    def _parse_footer(self, file: int) -> _Footer:
        start, stop = self.index.arrays["footer_offsets"][file : file + 2]
        parsed = parse(self.index.arrays["footer_bytes"][start:stop].tobytes())
        leaves = [
            leaf
            for leaf, path in enumerate(parsed.reader.column_paths)
            if path[0] in self._types and parsed.schema.column(leaf).physical_type == "BYTE_ARRAY"
        ]
        return _Footer(parsed.metadata, leaves)

    def blocks(self) -> Ranges:
        offsets = self.index.arrays["row_offsets"]
        return Ranges(offsets[:-1], offsets[1:])

    def split(self, start: int, stop: int) -> Sequence[Task]:
        """Part of a row group costs as much to read and decode as all of it."""
        task = Task(start, stop)
        return (Streamed(start, stop) if self._streamed[self._group(task)] else task,)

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
        with self._named(file, number):
            fetched = Fetched(self.reads(task), data)
            self._check_strings(fetched, group)
            reader = pq.ParquetFile(fetched, metadata=self._footer(file).metadata, pre_buffer=False)
            table = reader.read_row_group(number, stored, use_threads=False)
            if table.num_rows != last - first:
                raise ValueError(f"it has {table.num_rows} rows, and claims {last - first}")
            table = table.slice(task.start - first, task.stop - task.start)
            return {"id": np.arange(*task), **self._rows(table, folders)}

    @contextmanager
    def _named(self, file: int, number: int) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            place = f"row group {number} of {self.index.key(file) or 'the file'}"
            reason = "".join(filter(str.isprintable, " ".join(str(error).split())))
            raise SampleError(f"Cannot decode {place}: {reason.rstrip('.')}.") from None

    def _check_strings(self, data: Any, group: int) -> None:
        file, number = self.index.arrays["groups"][group].tolist()
        metadata, leaves = self._footer(file)
        if leaves and group not in self._checked:
            if strings_exceed(data, metadata, number, leaves, self._max_group_bytes):
                raise ValueError("its strings decode to more than dataset.max_group_mb")
            self._checked.add(group)

    def stream_rows(
        self, task: Task, part: int, parts: int, scope: Scope, fetch: Fetch
    ) -> Iterator[Rows]:
        """One of `parts` shares of the columns. All parts cut the rows at the same places."""
        group = self._group(task)
        file, number = self.index.arrays["groups"][group].tolist()
        at, last = self.index.arrays["row_offsets"][group : group + 2].tolist()
        size = self.index.arrays["group_bytes"].item(group)
        rows = max(min(_PIECE_BYTES * (last - at) // size, _PIECE_ROWS), 1)
        names = list(self._types)[
            len(self._types) * part // parts : len(self._types) * (part + 1) // parts
        ]
        folders = {name: value for name, value in self._folders[file].items() if name in names}
        with self._named(file, number):
            data, metadata = OnDemand(self.reads(task), fetch), self._footer(file).metadata
            self._check_strings(data, group)
            buffer = max(min(_BUFFER_BYTES // metadata.num_columns, _PIECE_BYTES), 1 << 16)
            reader = pq.ParquetFile(data, metadata=metadata, buffer_size=buffer, pre_buffer=False)
            stored = [name for name in names if name not in folders]
            for batch in reader.iter_batches(rows, [number], stored, use_threads=False):
                if len(batch) != min(rows, last - at):
                    break
                start, stop = max(at, task.start), min(at + len(batch), task.stop)
                table = pa.Table.from_batches([batch]).slice(start - at, max(stop - start, 0))
                yield {"id": np.arange(start, stop), **self._rows(table, folders, names)}
                if (at := at + len(batch)) >= task.stop:
                    return
            raise ValueError("it has fewer rows than it claims")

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

    def _rows(
        self, table: Any, folders: dict[str, Any] | None = None, names: list[str] | None = None
    ) -> Rows:
        found = dict(zip(table.column_names, table.columns, strict=True))
        for name, value in (folders or {}).items():
            found[name] = pa.chunked_array([pa.repeat(value, table.num_rows)])
        rows = {}
        for name in names or self._types:
            kind = self._types[name]
            column = found[name] if found[name].type == kind else found[name].cast(kind)
            whole = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            rows[COLUMN + name] = _converted(whole, self._dtypes[name])
        return rows

    def encoded(self) -> EncodedTable:
        keys = [self.index.key(file) for file in range(len(self._folders))]
        return EncodedTable(keys, list(self._types), self._rows)


def numpy_type(kind: Any) -> Any:
    """The NumPy type that holds this Arrow type's values and loses nothing, if there is one."""
    if pa.types.is_fixed_size_list(kind):
        return numpy_type(kind.value_type)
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
