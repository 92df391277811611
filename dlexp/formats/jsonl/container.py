"""Read the records of listed JSON files."""

import io
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from dlexp.contracts import Bytes, Fetch, Ranges, Read, Scope, Streamed, Task
from dlexp.errors import SampleError
from dlexp.fields import Values
from dlexp.formats.base import Format, Listed
from dlexp.formats.compression import Damaged, TooLarge
from dlexp.formats.jsonl.listing import list_jsonl, usual_window
from dlexp.formats.jsonl.parsing import BadRecord, Layout, column_of, parse
from dlexp.formats.jsonl.scanning import Reading, Text, first_object, is_whole_dataset, sniff
from dlexp.formats.jsonl.splitting import OtherForm
from dlexp.formats.jsonl.types import with_dtype
from dlexp.formats.notes import is_no_data
from dlexp.formats.scan import Files
from dlexp.index import Index

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_TASK_BYTES = 1 << 20


class JsonRecords(Format):
    """JSON files, read by byte range or, if any file is not seekable, as one stream each.

    The index has these arrays:

    - `firsts`: the id of each file's first record, and then the number of all records.
    - `size`: each file's size as it is stored.
    - `blanks`: the blank lines, which are needed to give a record's line number.
    - `offset`: each record's place in its file. Streamed files have none.
    - `length`: each record's bytes, only if more than a few blank lines lie between records,
      or some file has a layout other than `lines`.
    """

    name = "jsonl"
    file_pattern = r"\.((jsonl|ndjson)(\.\w+)?|json\.(gz|zstd?|xz|bz2))$"

    @classmethod
    def recognises(cls, files: Files, key: str) -> bool:
        return sniff(files.store, key, files.sizes[key]) is not None

    @classmethod
    def suggested_by(cls, files: Files, key: str) -> bool:
        """Return whether the file holds JSON records, or is a lone file with one object.

        In a folder, a file of one JSON object is instead one sample of the format `folder`, unless
        it holds a whole table. Listing then refuses it, with advice.
        """
        found = sniff(files.store, key, files.sizes[key])
        if found == "object" and key:
            count = sum(not is_no_data(other) for other in files.sizes)
            return is_whole_dataset(first_object(files.store, key, files.sizes[key]), count)
        return found is not None

    @classmethod
    def is_sibling(cls, files: Files, key: str, named: str) -> bool:
        """Return whether the file has records with mostly the same keys, unlike a class list."""
        if sniff(files.store, key, files.sizes[key]) != "rows":
            return False
        own, usual = (set(first_object(files.store, k, files.sizes[k])) for k in (key, named))
        return 2 * len(own & usual) > len(own | usual)

    @classmethod
    def list_samples(cls, files: Files, options: "Records") -> Listed:
        return list_jsonl(files, options)

    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        super().__init__(index, facts)
        self.reads_groups = facts["streams"]
        self.divisible, self.stream_parts = not self.reads_groups, int(self.reads_groups)
        self.window = facts.get("window", usual_window(facts["run"]))
        self._firsts = index.arrays["firsts"]

    def blocks(self) -> Ranges:
        if self.reads_groups:
            return Ranges(self._firsts[:-1], self._firsts[1:])
        return super().blocks()

    def split(self, start: int, stop: int, most: int) -> Iterable[Task]:
        """Cut the ids into tasks of up to `most` records and about 1 MiB, or into one stream."""
        if self.reads_groups:
            return [Streamed(start, stop)]
        offsets, tasks = self.index.arrays["offset"].data, []
        while start < stop:
            end = min(start + most, stop)
            if offsets[end - 1] - offsets[start] > _TASK_BYTES:
                end = bisect_right(offsets, offsets[start] + _TASK_BYTES, start, end)
            tasks.append(Task(start, end))
            start = end
        return tasks

    def _layout_of(self, file: int) -> Layout:
        layout: Layout = self.facts["layouts"][file] if "layouts" in self.facts else "lines"
        return layout

    def reads(self, task: Task) -> Sequence[Read]:
        file, arrays = self.file_of(task.start), self.index.arrays
        start, stop = 0, arrays["size"].item(file)
        if not self.reads_groups:
            start = arrays["offset"].item(task.start)
            if "length" in arrays:
                stop = arrays["offset"].item(task.stop - 1) + arrays["length"].item(task.stop - 1)
            elif task.stop < self._firsts.item(file + 1):
                stop = arrays["offset"].item(task.stop)
        return [Read(self.index.key(file), start, stop - start)]

    def stream(
        self, task: Task, part: int, parts: int, fetch: Fetch
    ) -> Iterator[tuple[Task, list[bytes]]]:
        """Yield the task's records as lines, in pieces that are bounded in bytes and in number."""
        ((key, _, size, _),), at = self.reads(task), task.start
        file, most = self.file_of(at), 4 * self.facts["run"]
        layout, passed = self._layout_of(file), self._firsts.item(file)
        reading = Reading(self.facts["longest"], self.facts.get("json_field"))
        try:
            for records in Text(fetch, key, size).records(layout, reading):
                due = records[at - passed : task.stop - passed]
                passed += len(records)
                if layout != "lines":
                    # Like a line feed, a carriage return is a space outside a string and an
                    # error inside one.
                    due = [record.replace(b"\n", b"\r") + b"\n" for record in due]
                for first in range(0, len(due), most):
                    piece = due[first : first + most]
                    yield Task(at, at + len(piece)), piece
                    at += len(piece)
                if at == task.stop:
                    return
        except Damaged as error:
            raise SampleError(f"Cannot read {self.place(at)}: {error}.") from None
        except (TooLarge, OtherForm):
            raise self._changed(at) from None
        raise self._changed(at)

    def _records(self, task: Task, data: bytes) -> list[bytes]:
        if self.reads_groups:
            return io.BytesIO(data).readlines()
        arrays = self.index.arrays
        offsets = arrays["offset"][task.start : task.stop]
        starts = (offsets - offsets[0]).tolist()
        if "length" in arrays:
            lengths = arrays["length"][task.start : task.stop].tolist()
            return [data[at : at + length] for at, length in zip(starts, lengths, strict=True)]
        # A line's bytes include the blank lines after it, which the parser passes over.
        return [data[start:stop] for start, stop in pairwise([*starts, len(data)])]

    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        records = self._records(task, bytes(data[0]))
        objects, are_good = parse(records, self._layout_of(self.file_of(task.start)))
        if not are_good:
            at, bad = next(item for item in enumerate(objects) if type(item[1]) is BadRecord)
            raise SampleError(f"{self.place(task.start + at)} {bad.reason}.")
        values = {field.name: column_of(objects, field.sources) for field in self.fields}
        for name, dtype in self.facts.get("dtypes", {}).items():
            values[name] = [with_dtype(value, dtype) for value in values[name]]
        return values

    def _changed(self, sample: int) -> SampleError:
        return SampleError(f"{self.place(sample)} has changed since it was listed.")

    def place(self, sample: int) -> str:
        file, blanks = self.file_of(sample), self.index.arrays["blanks"]
        before, name = sample - self._firsts.item(file), self.index.key(file) or "the file"
        if self._layout_of(file) != "lines":
            return f"record {before + 1} of {name}"
        earlier = blanks[(blanks[:, 0] == file) & (blanks[:, 1] <= before)]
        blank_lines = int(earlier[:, 2].sum()) if blanks.shape[1] == 3 else len(earlier)
        return f"line {1 + before + blank_lines} of {name}"
