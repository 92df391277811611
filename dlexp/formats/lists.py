"""Index the names in a file list, however it was saved, without listing the store."""

import csv
import io
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from itertools import chain, compress, islice

import numpy as np

from dlexp.errors import UsageError
from dlexp.index import Array, Index

_BLOCK = 256  # rows parsed at a time; more would outlive the youngest garbage collection
_SAMPLE = 200  # lines that decide the delimiter and the header
_TITLE_ROWS = 10
_MOST = 0.8
_END = "\0end"  # a last line of our own, which a quote that is still open swallows
_EXTENSION = re.compile(r"\.\w{1,10}$")
_FILE_NAME = re.compile(r".\.[A-Za-z]\w{0,9}$")
_NAME_LABEL = re.compile(r"(.+\.\w{1,10}) +\S.*")
_COLUMN_NAME = re.compile(
    r"(file|image|img|object)?[ _]?(path|name|key|file|url|uri)s?|image", re.I
)
_UNCLEAN = ("\n/", "\n.", "/.", "//")


def index_list(
    path: str,
    delimiter: str,
    prefix: str,
    column: int | str = 1,
    windows_paths: bool = False,
    exists: Callable[[str], bool] | None = None,
) -> Index:
    """Keys in the list's order, each with its line. Their sizes stay unknown until read.

    `exists` is asked of a few names that look misread. If another reading names a file, the list
    is refused with the key to set.
    """
    parser = _Parser(path, prefix, column, windows_paths, exists)
    try:
        with open(os.path.expanduser(path), "rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, "surrogateescape") as text:
                return parser.index(text, delimiter)
    except OSError as error:
        raise UsageError(
            f"Cannot read dataset.list={path}: {error.strerror}. It is a file on this machine."
        ) from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None


def _guess_delimiter(lines: list[str]) -> str:
    """The one that nearly every line has, and has first."""
    unquoted = re.sub(r'"[^"]*"', '""', "".join(lines)).split("\n")
    bare = [line.strip(" ") for line in unquoted if line.strip()]
    ragged, bare = bare, bare[len(bare) // 2 :]  # the second half is past any title
    common = [mark for mark in ",;\t" if sum(mark in line for line in bare) >= _MOST * len(bare)]
    if bare and common:
        return min(common, key=lambda mark: sum((line + mark).index(mark) for line in bare))
    if any("\t" in line.strip() for line in ragged):
        return "\t"
    return ";" if any(re.search(r"^[^,]*\.\w+ *;|^;", line) for line in ragged) else ","


def _header_lines(cells: list[str]) -> int:
    """How many lines come before the first that looks like the others."""
    names = [cell for cell in cells if cell]
    later = names[len(names) // 2 :]
    dotted = sum(bool(_EXTENSION.search(name)) for name in later) >= _MOST * len(later)
    for position, cell in enumerate(cells[:_TITLE_ROWS]):
        title = dotted and not _EXTENSION.search(cell) and ("/" not in cell or " " in cell)
        if cell and not title and not _COLUMN_NAME.fullmatch(cell) and not cell.startswith("# "):
            return position
    return 0


def _other_readings(row: list[str], name: str, mark: str) -> Iterator[tuple[str, str]]:
    """What else the row may name, each with the advice that makes it so."""
    if "\\" in name:
        yield name.replace("\\", "/"), "For backslashes, set dataset.windows_paths=true."
    if _FILE_NAME.search(name):
        return
    if found := _NAME_LABEL.fullmatch(name):
        yield found[1], "For NAME LABEL lines, set dataset.delimiter=space."
    for number, cell in enumerate(row, 1):
        if _FILE_NAME.search(cell.strip()):
            advice = (
                f"Put a name that holds {mark!r} in double quotes, or change dataset.delimiter."
            )
            yield mark.join(row[:number]).strip(), advice
            yield cell.strip(), f"Its names are in column {number}: set dataset.column={number}."
            return


class _Parser:
    def __init__(
        self,
        path: str,
        prefix: str,
        column: int | str,
        windows_paths: bool,
        exists: Callable[[str], bool] | None,
    ) -> None:
        self._path = path
        self._prefix = f"{prefix.rstrip('/')}/"
        self._column = column
        self._windows_paths = windows_paths
        self._exists = exists
        self._probes = 8
        """How many more names the store may be asked for."""
        self._notes: list[str] = []
        self._prefixed = 0
        self._long_rows: list[int] = []
        self._nameless: list[int] = []

    def index(self, text: io.TextIOBase, delimiter: str) -> Index:
        keys = bytearray()
        ends: list[Array] = [np.zeros(1, np.int64)]
        lines: list[Array] = []
        hashes: list[Array] = []
        for starts, cells in self._blocks(text, delimiter):
            numbers = np.fromiter(compress(starts, cells), np.uint32)
            names = self._cleaned(list(filter(None, cells)), numbers)
            joined = "".join(f"{name}\n" for name in names).encode(errors="surrogateescape")
            breaks = np.flatnonzero(np.frombuffer(joined, np.uint8) == ord("\n"))
            ends.append(len(keys) + breaks - np.arange(len(breaks)))
            keys += joined.replace(b"\n", b"")
            lines.append(numbers)
            hashes.append(np.fromiter(map(hash, names), np.int64, len(names)))
        if not keys:
            raise UsageError(
                f"No files in {self._path}: its column {self._column} is empty. "
                "Check dataset.column."
            )
        self._note_repeats(hashes)
        if self._prefixed:
            self._notes.append(
                f"{self._prefixed:,} name(s) already start with dataset.path, so it is not added."
            )
        for found, what in (
            (self._long_rows, "go on over several lines, inside quotes"),
            (self._nameless, "have no name and are left out"),
        ):
            if found:
                self._notes.append(
                    f"{len(found):,} row(s) of {self._path} {what}, first at line {found[0]}."
                )
        arrays = {"key_bytes": np.frombuffer(keys, np.uint8), "key_offsets": np.concatenate(ends)}
        return Index(arrays | {"line": np.concatenate(lines)}, self._notes)

    def _blocks(self, text: io.TextIOBase, delimiter: str) -> Iterator[tuple[list[int], list[str]]]:
        """The line at which each row starts, and its name, which is empty for no file."""
        sample = list(islice(text, _SAMPLE))
        if "\0" in "".join(sample):
            raise self._not_text()
        if sample and (declared := re.fullmatch(r'"?sep=([^"])"?\n', sample[0])):  # Excel's
            sample[0], delimiter = "\n", declared[1] if delimiter == "auto" else delimiter
        if delimiter == "auto":
            delimiter = _guess_delimiter(sample)
        mark = {"tab": "\t", "space": " "}.get(delimiter, delimiter)
        rows = self._rows(chain(sample, text), mark)
        block = list(islice(rows, _SAMPLE))
        at, header = self._find_column([row for _, row in block])
        if skipped := [
            row[at].strip() for _, row in block[:header] if row[at:] and row[at].strip()
        ]:
            self._notes.append(
                f"The start of {self._path} is taken for a header: {', '.join(map(repr, skipped))}."
            )
        block = block[header:] or list(islice(rows, _BLOCK))
        while block:
            cells = [row[at].strip() if len(row) > at else "" for _, row in block]
            yield [line for line, _ in block], self._checked(block, cells, mark)
            block = list(islice(rows, _BLOCK))

    def _rows(self, lines: Iterator[str], mark: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(chain(lines, [_END]), delimiter=mark, skipinitialspace=True)
        start = 1
        try:
            for row in reader:
                if row and row[-1].endswith(_END):
                    if row == [_END] and reader.line_num == start:
                        return
                    break
                if reader.line_num > start:
                    self._long_rows.append(start)
                yield start, row
                start = reader.line_num + 1
        except csv.Error as error:
            if reader.line_num == start:
                raise UsageError(f"Cannot read line {start} of {self._path}: {error}.") from None
        raise self._open_quote(start)

    def _find_column(self, rows: list[list[str]]) -> tuple[int, int]:
        """The position of the names in a row, and how many rows come before the first name."""
        if isinstance(self._column, int):
            at = self._column - 1
            return at, _header_lines([row[at].strip() if row[at:] else "" for row in rows])
        for number, row in enumerate(rows[:_TITLE_ROWS], 1):
            if self._column in (titles := [cell.strip() for cell in row]):
                return titles.index(self._column), number
        first = ", ".join(next(filter(None, rows), [])[:20])
        raise UsageError(f"{self._path} has no column {self._column}. Its first row is: {first}")

    def _checked(
        self, block: list[tuple[int, list[str]]], cells: list[str], mark: str
    ) -> list[str]:
        whole = "".join(cells)
        if "\0" in whole:
            raise self._not_text()
        if "\n" in whole:
            raise self._open_quote(
                next(row[0] for row, cell in zip(block, cells, strict=True) if "\n" in cell)
            )
        if self._windows_paths:
            cells = [cell.replace("\\", "/") for cell in cells]
        for (line, row), cell in zip(block, cells, strict=True):
            if not cell:
                self._nameless += [line] if "".join(row).strip() else []
            elif self._probes and ("\\" in cell or "." not in cell[-5:] or " " in cell):
                self._refuse_misread(line, row, cell, mark)
        return cells

    def _refuse_misread(self, line: int, row: list[str], name: str, mark: str) -> None:
        readings = list(_other_readings(row, name, mark))
        if not readings or self._exists is None:
            return
        self._probes -= 1
        if self._is_there(name):
            return
        for other, advice in readings:
            # pandas' index may come with Windows' names, and so may a label.
            if self._is_there(other) or self._is_there(other.replace("\\", "/")):
                raise UsageError(
                    f"Line {line} of {self._path} is read as {name}, which is not in "
                    f"{self._prefix}, but {other} is. {advice}"
                )

    def _is_there(self, name: str) -> bool:
        key = posixpath.normpath(name.removeprefix(self._prefix).lstrip("/"))
        inside = key != ".." and not key.startswith("../") and "\0" not in key
        return inside and self._exists is not None and self._exists(key)

    def _not_text(self) -> UsageError:
        return UsageError(f"{self._path} is not text. Save the list as CSV, uncompressed.")

    def _open_quote(self, line: int) -> UsageError:
        return UsageError(f"Line {line} of {self._path} opens a quote and does not close it.")

    def _cleaned(self, names: list[str], numbers: Array) -> list[str]:
        whole = "\n".join(["", *names])
        if any(sign in whole for sign in (*_UNCLEAN, "\ufeff")):
            return [self._clean(*entry) for entry in zip(names, numbers.tolist(), strict=True)]
        return names

    def _clean(self, name: str, number: int) -> str:
        key = name.lstrip("\ufeff")  # lists that were joined together
        if key.startswith(self._prefix) and self._prefix != "/":
            key = key[len(self._prefix) :]
            self._prefixed += 1
        key = key.removeprefix("./").lstrip("/")
        if key.startswith(".") or "/." in key or "//" in key or not key:
            outside = "://" in key
            key = posixpath.normpath(key)
            if outside or key in (".", "..") or key.startswith("../"):
                raise UsageError(
                    f"Line {number} of {self._path} names {name}, which is not in {self._prefix}."
                )
        return key

    def _note_repeats(self, hashes: list[Array]) -> None:
        every = np.concatenate(hashes)
        hashes.clear()
        every.sort()
        if repeats := int((every[1:] == every[:-1]).sum()):
            self._notes.append(
                f"{repeats:,} line(s) of {self._path} repeat a name. A cache may serve those reads."
            )
