"""Rows of Parquet files. Media is read by page where it can be, and else by row group.

A process reads and unpacks a page or a row group once, and its rows are then tasks for all threads.
This module imports pyarrow only on use, because choosing among the formats imports it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlexp.contracts import COLUMN, Bytes, Ranges, Read, Scope, SharedRead, Task
from dlexp.errors import SampleError, require
from dlexp.fields import Field, Values
from dlexp.formats.base import Format, Listed
from dlexp.formats.parquet.pages import values_in
from dlexp.formats.scan import Files
from dlexp.index import Array, Index
from dlexp.runtime.lru import LruCache

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_WINDOW_BYTES, _UNPACKED_BYTES, _SPLIT_BYTES = 4 << 20, 128 << 20, 32 << 20


class _PageRun(NamedTuple):
    """Consecutive pages of one column that are fetched in a single read."""

    first: int
    last: int
    shared: bool
    """True for a page that also holds rows of other tasks. Each process reads it only once."""


class Table(Format):
    """The format `parquet` of `dataset=records`. A row is a sample, and a column a field."""

    name = "parquet"
    file_pattern = r"\.(parquet|parq|pq)$"
    magic = b"PAR1"

    @classmethod
    def choose_files(cls, files: Files) -> None:
        """Keep every file. A Parquet file may have any name, so listing goes by its footer."""

    @classmethod
    def list_samples(cls, files: Files, options: "Records") -> Listed:
        require("parquet", "pyarrow")
        from dlexp.formats.parquet.fields import list_fields

        return list_fields(files, options)

    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        from dlexp.formats.parquet.features import raw_values
        from dlexp.formats.parquet.groups import RowGroups

        super().__init__(index, facts)
        self._raw_values = raw_values
        self._groups, self._edges = RowGroups(index), index.arrays["row_offsets"]
        self._pages = {column: index.arrays[name] for column, name in facts["paged"].items()}
        self._unpacked: LruCache[Values] = LruCache(_UNPACKED_BYTES)
        self._split: LruCache[tuple[Bytes, list[memoryview]]] = LruCache(_SPLIT_BYTES)
        self.reads_groups = not self._pages
        self.details["read by"] = "page" if self._pages else "row group"
        self.window = int(np.clip(_WINDOW_BYTES // self._groups.sample_bytes, 256, 65_536))

    def completed(self, options: "Records") -> Format:
        from dlexp.formats.parquet.features import declarations
        from dlexp.formats.parquet.footer import parse

        end = self.index.arrays["footer_offsets"].item(1)
        schema = parse(self.index.arrays["footer_bytes"][:end].tobytes()).schema_arrow
        return Table(self.index, self.facts | declarations(schema, self.fields, options))

    def blocks(self) -> Ranges:
        for pages in self._pages.values():
            return Ranges(pages[0], np.append(pages[0][1:], self._edges[-1]))
        return self._groups.blocks()

    def narrowed(self, field: Field) -> Format:
        paged = {
            name: array for name, array in self.facts["paged"].items() if name in field.sources
        }
        return Table(self.index, self.facts | {"fields": [field], "paged": paged})

    def _first_row(self, pages: Array, page: int) -> int:
        """Return the id of a page's first row, or the sample count for the page after the last."""
        return int(pages.item(0, page) if page < pages.shape[1] else self._edges.item(-1))

    def _page_runs(self, pages: Array, task: Task) -> list[_PageRun]:
        """Return the pages of one column that hold the task's rows, grouped by read."""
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
        key = self.index.key(self.index.arrays["groups"].item(self._groups.group_of(task.start), 0))
        reads: list[Read] = []
        for pages in self._pages.values():
            for run in self._page_runs(pages, task):
                start = pages.item(1, run.first)
                length = pages.item(1, run.last) + pages.item(2, run.last) - start
                reads.append((SharedRead if run.shared else Read)(key, start, length))
        return reads + [SharedRead(*read) for read in self._groups.reads(task)]

    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        parts = iter(data)
        stored: dict[str, Any] = {}
        for name, pages in self._pages.items():
            stored[name] = []
            for run in self._page_runs(pages, task):
                stored[name] += self._from_pages(name, run, task, next(parts), scope.epoch)
        if any(source not in stored for field in self.fields for source in field.sources):
            group, rest = self._groups.group_of(task.start), list(parts)
            whole = Task(*self._edges[group : group + 2].tolist())
            unpack = partial(self._groups.values, whole, rest, scope)
            size = sum(map(len, rest)) + 8 * (whole.stop - whole.start)
            for name, column in self._unpacked.get((scope.epoch, group), unpack, size).items():
                own = column[task.start - whole.start : task.stop - whole.start]
                stored[name.removeprefix(COLUMN)] = own
        return {field.name: self._raw_values(field, stored, self.facts) for field in self.fields}

    def _from_pages(
        self, column: str, run: _PageRun, task: Task, data: Bytes, epoch: int
    ) -> list[memoryview]:
        """Return the values of the task's rows from a run of pages, whose bytes are `data`."""
        pages = self._pages[column]
        start, stop = self._first_row(pages, run.first), self._first_row(pages, run.last + 1)

        def split() -> tuple[Bytes, list[memoryview]]:
            return data, values_in(data, bool(pages.item(3, run.first)))

        try:
            if run.shared:  # A page can hold a thousand values, so tasks share one parse of it.
                their_data, values = self._split.get((epoch, column, run.first), split, len(data))
            if not run.shared or their_data is not data:
                values = split()[1]
            if len(values) != stop - start:
                raise ValueError("it has another number of values than the index says")
        except ValueError as error:
            place = self.place(max(task.start, start))
            raise SampleError(f"Cannot read the page of {place}: {error}.") from None
        return values[max(task.start - start, 0) : task.stop - start]

    def place(self, sample: int) -> str:
        return self._groups.place(sample)
