"""A JSON object on each line. Plain files are indexed by line, and compressed ones are streamed."""

import gzip
import io
import json
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from dlexp.contracts import Bytes, Ranges, Read, Store, Streamed, Task
from dlexp.errors import BadFiles, SampleError, UsageError, require
from dlexp.fields.naming import choose
from dlexp.formats.base import Container, Listed, Values, runs_within
from dlexp.formats.stream import open_ranges
from dlexp.index import Index, pack_keys, pack_versions
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_AT_ONCE, _LOOKED_AT = 8, 200
_RUN_BYTES, _MOST_RUN, _PIECE = 1 << 15, 256, 1 << 20
_DAMAGE = (OSError, EOFError, zlib.error, ValueError)
_UNDELIVERED = (
    "line(s) have a field that the first lines lack. Name it in dataset.fields to get it."
)


def _unpacked(file: "io.BufferedReader[Any]") -> IO[bytes]:
    """Return the file's plain bytes. Its content tells how it is compressed."""
    start = file.peek(4)[:4]
    if start.startswith(_GZIP):
        return io.BufferedReader(gzip.GzipFile(fileobj=file), _PIECE)
    if start == _ZSTD or start[1:] == b"\x2a\x4d\x18":  # or a skippable frame before it
        require("parquet", "pyarrow")
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd"), _PIECE)
    return file


def _lines(file: IO[bytes], longest: int) -> Iterator[bytes]:
    for number, line in enumerate(iter(partial(file.readline, longest + 1), b""), 1):
        if len(line) > longest:
            raise ValueError(f"line {number:,} is over dataset.max_file_mb")
        yield line


@dataclass
class _File:
    is_plain: bool
    size: int = 0
    count: int = 0
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    blanks: list[int] = field(default_factory=list)
    """For each blank line, how many samples lie before it."""
    types: dict[str, set[type]] = field(default_factory=dict)


def _scan(store: Store, longest: int, entry: tuple[str, int]) -> _File | str:
    """Count the lines, and learn the fields from the first ones. A text says why a file is bad."""
    key, size = entry
    try:
        raw = open_ranges(store.read, key, size, 4 * _PIECE)
        file = _unpacked(raw)
        found = _File(file is raw)
        for line in _lines(file, longest):
            if line.isspace():
                found.blanks.append(found.count)
            else:
                if found.is_plain:
                    found.offsets.append(found.size)
                if found.count < _LOOKED_AT:
                    _learn(line, found.types)
                found.count += 1
            found.size += len(line)
    except SampleError as error:
        return str(error)
    except _DAMAGE as error:
        return f"Cannot read {store.where(key)}: {str(error).rstrip('.')}."
    if found.count and not found.types:
        return f"{store.where(key)} is no JSONL: line 1 is no JSON object, nor are the next."
    return found


def _learn(line: bytes, types: dict[str, set[type]]) -> None:
    with suppress(ValueError, AttributeError, RecursionError):  # it is named when it is due
        for name, value in json.loads(line).items():
            types.setdefault(name, set()).add(type(value))


def _kind(types: set[type]) -> str:
    if types - {type(None)} == {str}:
        return "text"
    return "number" if types <= {int, float} or types == {bool} else "json"


def list_jsonl(store: Store, sizes: dict[str, int], options: "Records") -> Listed:
    versions, longest = store.versions(list(sizes)), int((options.max_file_mb or 1e6) * 1e6)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = dict(
            zip(sizes, pool.map(partial(_scan, store, longest), sizes.items()), strict=True)
        )
    if bad := {key: reason for key, reason in found.items() if isinstance(reason, str)}:
        raise BadFiles(bad)
    if not (files := {k: f for k, f in found.items() if isinstance(f, _File) and f.count}):
        raise UsageError(f"No samples in {store.where()}: its JSONL has no lines.")
    types: dict[str, set[type]] = {}
    for file in files.values():
        for name, seen in file.types.items():
            types.setdefault(name, set()).update(seen)
    fields = choose(
        options.fields, {name: _kind(seen) for name, seen in types.items()}, store.where()
    )
    firsts, notes = np.cumsum([0, *(file.count for file in files.values())]), []
    streams = not all(file.is_plain for file in files.values())
    arrays = {"firsts": firsts, "size": np.array([sizes[key] for key in files])}
    blanks = [(at, n) for at, file in enumerate(files.values()) for n in file.blanks]
    arrays["blanks"] = np.array(blanks, np.int64).reshape(-1, 2)
    if streams:
        notes.append(
            "Compressed JSONL is read from each file's start, by a thread of the trainer's "
            "process. It is shuffled by file, and within sampler.window."
        )
    else:
        arrays["offset"] = np.concatenate(
            [np.frombuffer(f.offsets, np.int64) for f in files.values()]
        )
    mean = sum(file.size for file in files.values()) / firsts[-1]
    facts: dict[str, Any] = {"streams": streams, "longest": longest, "all": options.fields is None}
    facts["run"] = int(np.clip(_RUN_BYTES // mean, 1, _MOST_RUN))
    facts["floats"] = [f.name for f in fields if any(float in types[s] for s in f.sources)]
    return Listed(fields, arrays | pack_versions(versions) | pack_keys(files), notes, facts)


def open_jsonl(index: Index, facts: dict[str, Any]) -> "Lines":
    return Lines(index, facts)


class Lines(Container):
    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        super().__init__(index, facts)
        self.reads_groups = facts["streams"]
        self.window = max(32 * facts["run"], 256)
        self._firsts = index.arrays["firsts"]

    def blocks(self) -> Ranges:
        if self.reads_groups:
            return Ranges(self._firsts[:-1], self._firsts[1:])
        return runs_within(self._firsts, self.facts["run"])

    def split(self, start: int, stop: int, most: int) -> Iterable[Task]:
        return [Streamed(start, stop)] if self.reads_groups else super().split(start, stop, most)

    def _file(self, sample: int) -> int:
        return bisect_right(self._firsts.data, sample) - 1

    def reads(self, task: Task) -> Sequence[Read]:
        file, arrays = self._file(task.start), self.index.arrays
        start, stop = 0, arrays["size"].item(file)
        if not self.reads_groups:
            start = arrays["offset"].item(task.start)
            stop = arrays["offset"].item(task.stop) if task.stop < self._firsts[file + 1] else stop
        return [Read(self.index.key(file), start, stop - start)]

    def stream(
        self, task: Task, fetch: Callable[[Read], Bytes]
    ) -> Iterator[tuple[Task, list[bytes]]]:
        ((key, _, size, _),), at = self.reads(task), task.start
        try:
            lines = _lines(_unpacked(open_ranges(fetch, key, size, _PIECE)), self.facts["longest"])
            before = at - self._firsts.item(self._file(at))
            due = islice((line for line in lines if not line.isspace()), before, None)
            while at < task.stop:
                if not (some := list(islice(due, min(4 * self.facts["run"], task.stop - at)))):
                    raise ValueError("the file has fewer lines than when it was listed")
                yield Task(at, at + len(some)), some
                at += len(some)
        except _DAMAGE as error:
            raise SampleError(f"Cannot read {self.place(at)}: {str(error).rstrip('.')}.") from None

    def values(self, task: Task, data: Sequence[Bytes], epoch: int, tally: Tally) -> Values:
        lines = [line for line in bytes(data[0]).split(b"\n") if line and not line.isspace()]
        if len(lines) != task.stop - task.start:
            raise SampleError(f"{self.place(task.start)} has changed since it was listed.")
        values: Values = {field.name: [] for field in self.fields}
        for sample, line in enumerate(lines, task.start):
            record = self._parsed(line, sample)
            for one in self.fields:
                if (source := next((s for s in one.sources if s in record), None)) is None:
                    raise self.lacks(sample, one)
                values[one.name].append(record[source])
            if self.facts["all"] and len(record) > len(self.fields):
                tally.notice(_UNDELIVERED, sample, self.place(sample))
        return values

    def _parsed(self, line: bytes, sample: int) -> dict[str, Any]:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[union-attr]
            raise SampleError(f"{self.place(sample)} is no JSON: {reason}.") from None
        if not isinstance(record, dict):
            raise SampleError(
                f"{self.place(sample)} holds a {type(record).__name__}, and no object."
            )
        return record

    def place(self, sample: int) -> str:
        file, blanks = self._file(sample), self.index.arrays["blanks"]
        before = sample - self._firsts.item(file)
        line = 1 + before + int(((blanks[:, 0] == file) & (blanks[:, 1] <= before)).sum())
        return f"line {line} of {self.index.key(file) or 'the file'}"
