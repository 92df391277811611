"""Rows of Parquet files. Media is read by page where it can be, and else by row group.

A process reads and unpacks a page or a row group once, and its rows are then tasks for all threads.
"""

import json
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlexp.contracts import COLUMN, Bytes, PlainScope, Ranges, Read, Rows, SharedRead, Store, Task
from dlexp.errors import BadFiles, SampleError
from dlexp.fields.naming import Field, choose
from dlexp.formats.base import Container, Listed, Values
from dlexp.formats.parquet.footer import parse, spans
from dlexp.formats.parquet.listing import first_schema, index_parquet
from dlexp.formats.parquet.media import features_of
from dlexp.formats.parquet.pages import find_pages, leaf_of, values_in
from dlexp.formats.parquet.source import ParquetSource, numpy_type
from dlexp.index import Array, Index, pack_classes
from dlexp.runtime.lru import LruCache
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_FEATURES = {"Image": "image", "Audio": "audio", "Video": "video"}
_WINDOW_BYTES, _UNPACKED_BYTES, _SPLIT_BYTES = 4 << 20, 128 << 20, 32 << 20
_AT_ONCE = 16


def _kind(stored: Any, feature: dict[str, Any]) -> str:
    stored = stored.value_type if pa.types.is_dictionary(stored) else stored
    if feature.get("_type") in _FEATURES:
        return _FEATURES[feature["_type"]]
    if str(stored) in ("string", "large_string", "string_view"):
        return "text"
    if "binary" in str(stored).partition("<")[0]:
        return "bytes"
    if numpy_type(stored) is None:
        return "json"
    return "array" if pa.types.is_fixed_size_list(stored) else "number"


def list_parquet(store: Store, sizes: dict[str, int], options: "Records") -> Listed:
    schema = first_schema(store)
    features = features_of(schema)
    stored = {field.name: _kind(field.type, features.get(field.name, {})) for field in schema}
    fields = choose(options.fields, stored, store.where())
    columns = list(dict.fromkeys(source for field in fields for source in field.sources))
    index = index_parquet(store, columns, options.max_group_mb * 1e6)
    for name in json.loads(index.arrays["facts"].tobytes())["with_nulls"]:
        if stored[name] in ("number", "array"):
            stored[name] = "json"  # a tensor cannot hold a null
    fields = choose(options.fields, stored, store.where())
    arrays, paged = dict(index.arrays), dict[str, str]()
    for column in dict.fromkeys(field.sources[0] for field in fields if _is_media(field, stored)):
        if (pages := _pages(store, index, column)) is not None:
            paged[column] = f"pages{len(paged)}"
            arrays[paged[column]] = pages
    if paged:
        arrays |= _without(index, sizes, list(paged))
    labels = [f for f in fields if features.get(f.sources[0], {}).get("_type") == "ClassLabel"]
    if labels and (names := features[labels[0].sources[0]].get("names")):
        arrays |= pack_classes({name: label for label, name in enumerate(names)})
    turned = [f.name for f in fields if features.get(f.sources[0], {}).get("_type") == "Image"]
    return Listed(fields, arrays, index.notes, {"paged": paged, "exif": turned})


def _is_media(field: Field, stored: dict[str, str]) -> bool:
    return len(field.sources) == 1 and stored[field.sources[0]] in ("bytes", *_FEATURES.values())


def _footers(index: Index) -> list[bytes]:
    parts = np.split(index.arrays["footer_bytes"], index.arrays["footer_offsets"][1:-1])
    return [part.tobytes() for part in parts]


def _pages(store: Store, index: Index, column: str) -> Array | None:
    """Return a row each of all pages' first ids, offsets, lengths, and whether they have levels."""

    def of_file(number: int, footer: bytes) -> list[list[int]] | None:
        file, key = parse(footer), index.key(number)
        try:
            leaf = leaf_of(file, column)
            pages = None if leaf is None else find_pages(store, key, footer, file, leaf)
        except (ValueError, LookupError, TypeError) as error:
            raise BadFiles(
                {key: f"{store.where(key)} has a damaged page index: {error}."}
            ) from None
        first = index.arrays["row_offsets"].item(index.arrays["groups"][:, 0].searchsorted(number))
        levels = file.schema.column(leaf).max_definition_level if pages else 0
        return pages and [[first + row, offset, length, levels] for row, offset, length in pages]

    footers = _footers(index)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = list(pool.map(of_file, range(len(footers)), footers))
    if None in found:
        return None
    return np.ascontiguousarray(np.array([page for own in found for page in own or ()], np.int64).T)


def _without(index: Index, sizes: dict[str, int], paged: list[str]) -> dict[str, Array]:
    """Return the arrays of the index that change if those columns are not read by row group."""
    schema = pa.ipc.read_schema(pa.py_buffer(index.arrays["schema"]))
    rest, files, ranges = pa.schema(f for f in schema if f.name not in paged), [], []
    for file in map(parse, _footers(index)):
        paths = enumerate(file.reader.column_paths)
        files.append((file.metadata, {leaf for leaf, path in paths if path[0] in rest.names}))
    for at, number in index.arrays["groups"].tolist():
        metadata, leaves = files[at]
        ranges.append(spans(metadata, metadata.row_group(number), leaves, sizes[index.key(at)]))
    return {
        "schema": np.frombuffer(rest.serialize(), np.uint8),
        "range_offsets": np.cumsum([0, *map(len, ranges)]),
        "ranges": np.array([span for own in ranges for span in own], np.int64).reshape(-1, 2),
    }


def open_parquet(index: Index, facts: dict[str, Any]) -> "Table":
    return Table(index, facts)


class _PageRun(NamedTuple):
    """Consecutive pages of one column, which one read fetches."""

    first: int
    last: int
    shared: bool
    """True for one page that also holds other tasks' rows. A process reads that only once."""


class Table(Container):
    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        super().__init__(index, facts)
        self._groups, self._edges = ParquetSource(index), index.arrays["row_offsets"]
        self._pages = {column: index.arrays[name] for column, name in facts["paged"].items()}
        self._unpacked: LruCache[Rows] = LruCache(_UNPACKED_BYTES)
        self._split: LruCache[tuple[Bytes, list[memoryview]]] = LruCache(_SPLIT_BYTES)
        self.reads_groups = not self._pages
        self.details["read by"] = "page" if self._pages else "row group"
        self.window = int(np.clip(_WINDOW_BYTES // self._groups.sample_bytes, 256, 65_536))

    def blocks(self) -> Ranges:
        for pages in self._pages.values():
            return Ranges(pages[0], np.append(pages[0][1:], self._edges[-1]))
        return self._groups.blocks()

    def _group(self, sample: int) -> int:
        return bisect_right(self._edges.data, sample) - 1

    def _first_row(self, pages: Array, page: int) -> int:
        """Return a page's first id, or for the page after the last the number of samples."""
        return int(pages.item(0, page) if page < pages.shape[1] else self._edges.item(-1))

    def _page_runs(self, pages: Array, task: Task) -> list[_PageRun]:
        """Return the pages of one column that hold the task's rows, in the runs that are read."""
        first, last = (bisect_right(pages[0].data, n) - 1 for n in (task.start, task.stop - 1))
        before, after = [], []
        if self._first_row(pages, first) < task.start:
            before = [_PageRun(first, first, shared=True)]
            first += 1
        if first <= last and self._first_row(pages, last + 1) > task.stop:
            after = [_PageRun(last, last, shared=True)]
            last -= 1
        own = [_PageRun(first, last, shared=False)] if first <= last else []
        return before + own + after

    def reads(self, task: Task) -> Sequence[Read]:
        key = self.index.key(self.index.arrays["groups"].item(self._group(task.start), 0))
        reads: list[Read] = []
        for pages in self._pages.values():
            for run in self._page_runs(pages, task):
                start = pages.item(1, run.first)
                length = pages.item(1, run.last) + pages.item(2, run.last) - start
                reads.append((SharedRead if run.shared else Read)(key, start, length))
        return reads + [SharedRead(*read) for read in self._groups.reads(task)]

    def values(self, task: Task, data: Sequence[Bytes], epoch: int, tally: Tally) -> Values:
        parts = iter(data)
        stored: dict[str, Any] = {}
        for name, pages in self._pages.items():
            stored[name] = []
            for run in self._page_runs(pages, task):
                stored[name] += self._from_pages(name, run, task, next(parts), epoch)
        if any(source not in stored for field in self.fields for source in field.sources):
            group, rest = self._group(task.start), list(parts)
            whole = Task(*self._edges[group : group + 2].tolist())
            unpack = partial(self._groups.decode, whole, rest, PlainScope(epoch, tally))
            size = sum(map(len, rest)) + 8 * (whole.stop - whole.start)
            for name, column in self._unpacked.get((epoch, group), unpack, size).items():
                if name.startswith(COLUMN):
                    own = column[task.start - whole.start : task.stop - whole.start]
                    stored[name.removeprefix(COLUMN)] = own
        return {field.name: self._of_field(field, stored) for field in self.fields}

    def _from_pages(
        self, column: str, run: _PageRun, task: Task, data: Bytes, epoch: int
    ) -> list[memoryview]:
        """Return the task's values among those of the run, whose bytes are `data`."""
        pages = self._pages[column]
        start, stop = self._first_row(pages, run.first), self._first_row(pages, run.last + 1)

        def split() -> tuple[Bytes, list[memoryview]]:
            return data, values_in(data, bool(pages.item(3, run.first)))

        try:
            if run.shared:  # a page can hold a thousand values, which one task finds for all
                their_data, values = self._split.get((epoch, column, run.first), split, len(data))
            if not run.shared or their_data is not data:
                values = split()[1]
            if len(values) != stop - start:
                raise ValueError("it has another number of values than the index says")
        except ValueError as error:
            place = self.place(max(task.start, start))
            raise SampleError(f"Cannot read the page of {place}: {error}.") from None
        return values[max(task.start - start, 0) : task.stop - start]

    def _of_field(self, field: Field, stored: dict[str, Any]) -> Any:
        columns = [_plain(stored[source], field.kind) for source in field.sources]
        if len(columns) == 1:
            return columns[0]
        return [next((v for v in row if v is not None), None) for row in zip(*columns, strict=True)]

    def place(self, sample: int) -> str:
        files = self.index.arrays["groups"][:, 0]
        file = files.item(self._group(sample))
        row = sample - self._edges.item(files.searchsorted(file))
        return f"row {row} of {self.index.key(file) or 'the file'}"


def _plain(column: Any, kind: str) -> Any:
    """Return an Arrow array as a list. A struct of `bytes` and `path` gives its bytes."""
    if not isinstance(column, pa.Array):
        return column
    names = {field.name for field in column.type} if pa.types.is_struct(column.type) else None
    if names == {"bytes", "path"} and kind != "json":
        column = pc.struct_field(column, "bytes")
    return column.to_pylist()
