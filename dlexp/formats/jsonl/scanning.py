"""Read one JSON file through, to find its layout, its records and their types."""

import re
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, compress, filterfalse, islice
from typing import Any, Literal

import numpy as np

from dlexp.contracts import Bytes, Read, Store
from dlexp.formats.compression import Damaged, TooLarge, compression_of, has_long_window, pieces_of
from dlexp.formats.jsonl.parsing import BadRecord, Layout, parse
from dlexp.formats.jsonl.splitting import OtherForm, as_utf8, split_lines, split_values
from dlexp.formats.jsonl.types import FieldTypes
from dlexp.formats.stream import open_ranges

WINDOW_BYTES = 80_000_000
"""The most bytes of records in a shuffle window. The next window fills while one is delivered."""

_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch that with git lfs pull.",
    b"PK\x03\x04": "is a zip archive. Unpack it first.",
    b"7z\xbc\xaf": "is a 7z archive. Unpack it first.",
    b"\x04\x22\x4d\x18": "is compressed with LZ4. Use gzip, zstd, xz or bzip2, or none.",
    b"PAR1": "is Parquet. Give it a name that ends in .parquet.",
}
_START_OF_JSON = re.compile(rb'\s*(\{\s*["}]|\[\s*[\[{"\]])')
# An object with this many strings or keys is more likely a whole dataset than one sample.
_MANY = 100
_FEW_FILES = 32
_LONGEST_SNIFFED = 1 << 24
# Reading a zstd file with a long window takes up to 2 GiB, so only one is read at a time.
_ONE_LONG_WINDOW = threading.Lock()


@dataclass(frozen=True)
class Reading:
    """The options that decide how a file is cut into records."""

    longest: int
    """The most bytes that a record may have."""
    json_field: str | None = None
    limit_key: str = "dataset.max_file_mb"
    """The config key that set `longest`, for messages."""


class Text:
    """Reads a JSON file as pieces of UTF-8, and decompresses and transcodes it if need be.

    The function `read` fetches `piece_bytes` of the stored file at a time.
    """

    def __init__(
        self, read: Callable[[Read], Bytes], key: str, size: int, piece_bytes: int = 1 << 20
    ) -> None:
        file = open_ranges(read, key, size, max(min(piece_bytes, size), 1))
        stored_start = file.peek(18)[:18]
        is_utf8, pieces = as_utf8(pieces_of(file))
        self.start = next(pieces, b"")
        """The first piece."""
        self.pieces = chain([self.start], pieces)
        self.is_seekable = is_utf8 and compression_of(stored_start) is None
        """True if an offset in the text is the same offset in the file."""
        self.has_long_window = has_long_window(stored_start)

    def records(self, layout: Layout, reading: Reading) -> Iterator[list[bytes]]:
        """Yield the file's records in blocks, some of which may be empty."""
        if layout == "lines":
            blocks = split_lines(self.pieces, reading.longest)
            return (list(filterfalse(bytes.isspace, lines)) for lines in blocks)
        found = split_values(self.pieces, reading.longest, reading.json_field)
        return (records for _, records in found)


class Scan:
    """Collects the offsets, field types and faults of one file's records, in one `Layout`."""

    def __init__(self, layout: Layout, is_seekable: bool, chosen: dict[str, str] | None) -> None:
        self.layout, self.is_seekable = layout, is_seekable
        self.count = 0
        """The number of records, bad ones included."""
        self.size = 0
        """The bytes of all lines, or of all records in another layout."""
        self.record_bytes = 0
        self.is_array = False
        self.offsets, self.lengths = array("q"), array("q")
        """Each record's byte offset and length. Both stay empty if the file is not seekable."""
        self.blank_runs = array("q")
        """Two numbers for each run of blank lines: the records before it, and its line count."""
        self.types = FieldTypes(chosen)
        self.bad = 0
        self.first_bad = ""
        """The place and the fault of the first record that is no JSON object."""
        self.table_advice: str | None = None
        """Advice on how to read the rows, if the file's only record looks like a whole dataset."""
        self.window = WINDOW_BYTES
        """How many consecutive records fit in `WINDOW_BYTES`, wherever in the file they lie."""
        self._lines = 0
        self._recent: deque[tuple[int, int]] = deque()
        self._recent_count = self._recent_bytes = 0
        self._non_ascii = self._other_encoding = 0
        self._first_other_encoding = ""

    def add_lines(self, lines: list[bytes]) -> None:
        records = list(filterfalse(bytes.isspace, lines))
        sizes = np.fromiter(map(len, lines), np.int64, len(lines))
        starts = self.size + sizes.cumsum() - sizes
        self.size += int(sizes.sum())
        numbers = self._lines + np.arange(1, len(lines) + 1)
        if len(records) < len(lines):
            is_blank = np.fromiter(map(bytes.isspace, lines), bool, len(lines))
            spans = np.ones(len(lines), np.int64)
            spans[is_blank] = [line.count(b"\n") or 1 for line in compress(lines, is_blank)]
            before = self.count + (~is_blank).cumsum()[is_blank]
            places, firsts = np.unique(before, return_index=True)
            runs = np.stack([places, np.add.reduceat(spans[is_blank], firsts)], 1)
            self.blank_runs.frombytes(runs.tobytes())
            numbers = self._lines + spans.cumsum()
            self._lines = numbers.item(-1)
            starts, sizes, numbers = starts[~is_blank], sizes[~is_blank], numbers[~is_blank]
        else:
            self._lines += len(lines)
        if self.is_seekable:
            self.offsets.frombytes(starts.tobytes())
            self.lengths.frombytes(sizes.tobytes())
        self._add(records, int(sizes.sum()), lambda at: f"line {numbers[at]}")

    def add_values(self, starts: list[int], records: list[bytes]) -> None:
        size, first = sum(map(len, records)), self.count + 1
        self.size += size
        if self.is_seekable:
            self.offsets.extend(starts)
            self.lengths.extend(map(len, records))
        self._add(records, size, lambda at: f"record {first + at}")

    def _add(self, records: list[bytes], size: int, place: Callable[[int], str]) -> None:
        if not records:
            return
        objects, are_good = parse(records, self.layout)
        if not are_good:
            for at, bad in enumerate(objects):
                if type(bad) is BadRecord:
                    self._add_bad(bad, place(at))
            records = [r for r, one in zip(records, objects, strict=True) if type(one) is dict]
        self.count += len(objects)
        self.record_bytes += size
        self._fit_window(len(objects), size)
        objects = objects if are_good else [one for one in objects if type(one) is dict]
        self._non_ascii += len(records) - sum(map(bytes.isascii, records))
        self.types.add(objects)
        self.table_advice = _table_advice(objects[0]) if objects and self.count == 1 else None

    def _add_bad(self, bad: BadRecord, place: str) -> None:
        self.bad += 1
        self.first_bad = self.first_bad or f"{place} {bad.reason}"
        if bad.is_other_encoding:
            self._other_encoding += 1
            self._first_other_encoding = self._first_other_encoding or f"{place} {bad.reason}"

    def _fit_window(self, count: int, size: int) -> None:
        self._recent.append((count, size))
        self._recent_count += count
        self._recent_bytes += size
        while self._recent_bytes > WINDOW_BYTES:
            self.window = min(self.window, max(self._recent_count - 1, 1))
            count, size = self._recent.popleft()
            self._recent_count -= count
            self._recent_bytes -= size

    def finish(self) -> "Scan":
        """Return the scan, or raise `OtherForm` if the file is in an encoding other than UTF-8.

        A few invalid records among valid UTF-8 count as damage, and not as another encoding.
        """
        self._recent.clear()
        if self._other_encoding > self._non_ascii:
            raise OtherForm(
                f"is in another encoding, such as Windows-1252 or GBK: {self._first_other_encoding}"
                ". Convert it, as with iconv -f WINDOWS-1252 -t UTF-8."
            )
        return self


def _table_advice(only: dict[str, Any]) -> str | None:
    """Return how to get the rows of a file's only object, if that seems to hold many samples."""
    lists = {key: value for key, value in only.items() if type(value) is list and len(value) > 1}
    for key in sorted(lists, key=lambda key: -len(lists[key])):
        first = lists[key][0]
        if type(first) is dict or (type(first) is str and len(lists[key]) >= _MANY):
            return (
                f"To read the {len(lists[key]):,} items under {key}, set dataset.json_field={key}."
            )
    is_nested = bool(only) and all(type(v) in (list, dict) and len(v) > 1 for v in only.values())
    if is_nested or len(only) >= _MANY or any(map(_is_table, only.values())):
        return (
            "If it holds a table by columns or by row names, save that as JSON lines, as pandas' "
            "to_json does with orient='records', lines=True."
        )
    return None


def _is_table(value: Any) -> bool:
    """Return whether a value is an object of equally long lists, or an object of many values."""
    if type(value) is not dict:
        return False
    lengths = {len(column) if type(column) is list else 0 for column in value.values()}
    return len(value) >= _MANY or (len(lengths) == 1 and lengths.pop() > 1)


def scan_file(
    store: Store, key: str, size: int, reading: Reading, chosen: dict[str, str] | None
) -> Scan:
    """Return what a file holds. Raise `Damaged`, `TooLarge` or `OtherForm` if it cannot be read.

    The file's first line suggests a layout. If the file has faults in that layout, it is read in
    the other one too. So objects that are pretty-printed, or that share a line, are found, and one
    bad line among JSON lines costs only its own sample.
    """
    text = Text(store.read, key, size)
    _refuse_other_format(text.start)

    def again() -> Text:
        return Text(store.read, key, size)

    with _ONE_LONG_WINDOW if text.has_long_window else nullcontext():
        if reading.json_field is not None:
            return _as_values(text, reading, chosen)
        if _starts_like_lines(text.start):
            lines = _as_lines(text, reading, chosen)
            if lines.bad:
                with suppress(Damaged, TooLarge):
                    values = _as_values(again(), reading, chosen)
                    if not values.bad:
                        return values
            return lines
        try:
            return _as_values(text, reading, chosen)
        except Damaged:
            # These may be JSON lines whose first line is bad.
            if _has_good_line(text.start):
                lines = _as_lines(again(), reading, chosen)
                if 2 * lines.bad <= lines.count:
                    return lines
            raise


def _refuse_other_format(start: bytes) -> None:
    for signature, what in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise OtherForm(what)
    if start.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        raise OtherForm("is HTML or XML, such as the web page that a failed download saves.")
    if start[257:262] == b"ustar" and b"\0" in start[:257]:
        raise OtherForm("is a tar archive. Unpack it first.")
    if compression_of(start):
        raise OtherForm("is compressed twice. Decompress it once.")


def _starts_like_lines(start: bytes) -> bool:
    first, line_end, _ = start.lstrip().partition(b"\n")
    if first.startswith(b"["):
        return False
    return not line_end or parse([first], "lines")[1]


def _as_lines(text: Text, reading: Reading, chosen: dict[str, str] | None) -> Scan:
    scan = Scan("lines", text.is_seekable, chosen)
    for lines in split_lines(text.pieces, reading.longest):
        scan.add_lines(lines)
    return scan.finish()


def _has_good_line(start: bytes) -> bool:
    return any(parse([line], "lines")[1] for line in start.split(b"\n", 200)[:200])


def _as_values(text: Text, reading: Reading, chosen: dict[str, str] | None) -> Scan:
    scan = Scan("objects", text.is_seekable, chosen)
    scan.is_array = reading.json_field is not None or text.start.lstrip().startswith(b"[")
    for starts, records in split_values(text.pieces, reading.longest, reading.json_field):
        if scan.is_array and not scan.count and not records[0].startswith((b"{", b"null")):
            scan.layout = "texts"
        scan.add_values(starts, records)
    return scan.finish()


def first_object(store: Store, key: str, size: int) -> dict[str, Any]:
    """Return a file's first record, or an empty dict if that is damaged, huge or no object."""
    with suppress(Damaged, TooLarge, OtherForm):
        blocks = Text(store.read, key, size, 1 << 17).records("objects", Reading(_LONGEST_SNIFFED))
        for record in chain.from_iterable(blocks):
            (first,), is_good = parse([record], "objects")
            return first if is_good else {}
    return {}


def is_whole_dataset(only: dict[str, Any], file_count: int) -> bool:
    """Return whether a file's only object is a table, and not one sample of a folder.

    One sample's annotations can look like a table too. So if there are several files, they must be
    few and the table must be long.
    """
    if file_count > _FEW_FILES or not _table_advice(only):
        return False
    parts = [only, *(value for value in only.values() if type(value) in (list, dict))]
    return file_count == 1 or max(map(len, parts)) >= _MANY


def sniff(store: Store, key: str, size: int) -> Literal["rows", "object"] | None:
    """Tell from its start whether a file is JSON, whatever its name, compression and encoding.

    Args:
        store: The store that holds the file, as in `sniff(store, "AA/wiki_00", 1_048_213)`.
        key: The file's key.
        size: The file's size in bytes.

    Returns:
        `rows` for several objects, or for an array of objects, strings or arrays. `object` for a
        single object. None for anything else.
    """
    try:
        text = Text(store.read, key, size, 1 << 17)
    except Damaged:
        return None
    if not _START_OF_JSON.match(text.start):
        return None
    if text.start.lstrip().startswith(b"["):
        return "rows"
    try:
        records = chain.from_iterable(text.records("objects", Reading(_LONGEST_SNIFFED)))
        return "object" if len(list(islice(records, 2))) == 1 else "rows"
    except (Damaged, TooLarge):
        return "rows"  # `scan_file` will then report the fault.
