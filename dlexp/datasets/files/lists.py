"""Index the first column of a file list, however it was saved, without asking the store."""

import codecs
import csv
import io
import os
import posixpath
import re
from collections.abc import Iterator
from itertools import chain, compress

import numpy as np

from dlexp.errors import UsageError
from dlexp.index import Array, Index

_BLOCK = 1 << 20  # characters parsed at a time
_SAMPLE = 200  # lines that decide the delimiter and the header
_MOST = 0.8
_EXTENSION = re.compile(r"\.\w{1,10}$")
_COLUMN_NAME = re.compile(
    r"(file|image|img|object)?[ _]?(path|name|key|file|url|uri)s?|image", re.I
)
_UNCLEAN = ("\n/", "\n.", "/.", "//")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def index_list(path: str, delimiter: str, prefix: str) -> Index:
    """Keys in the list's order, each with its line. Their sizes stay unknown until read."""
    try:
        with open(os.path.expanduser(path), "rb") as raw:
            encoding = _encoding(raw.peek(4096))
            with io.TextIOWrapper(raw, encoding, "surrogateescape") as text:
                return _Parser(path, prefix).index(text, delimiter)
    except OSError as error:
        raise UsageError(
            f"Cannot read dataset.list={path}: {error.strerror}. It is a file on this machine."
        ) from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None


def _encoding(start: bytes) -> str:
    for mark, name in _BOMS:
        if start.startswith(mark):
            return name
    for name, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > _MOST * len(high_bytes):
            return name
    return "utf-8-sig"


def _guess_delimiter(lines: list[str]) -> str:
    """The one that nearly every line has, and has first."""
    bare = [re.sub(r'"[^"]*"', "", line.strip(" \n")) for line in lines if line.strip()]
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
    for position, cell in enumerate(cells[:10]):
        title = dotted and not _EXTENSION.search(cell) and ("/" not in cell or " " in cell)
        if cell and not title and not _COLUMN_NAME.fullmatch(cell) and not cell.startswith("# "):
            return position
    return 0


class _Parser:
    def __init__(self, path: str, prefix: str) -> None:
        self._path = path
        self._prefix = f"{prefix.rstrip('/')}/"
        self._notes: list[str] = []
        self._prefixed = 0

    def index(self, text: io.TextIOBase, delimiter: str) -> Index:
        keys = bytearray()
        ends: list[Array] = [np.zeros(1, np.int64)]
        lines: list[Array] = []
        hashes: list[Array] = []
        for first, cells in self._blocks(text, delimiter):
            numbers = np.fromiter(compress(range(first, first + len(cells)), cells), np.uint32)
            names = self._cleaned(list(filter(None, cells)), numbers)
            joined = "".join(f"{name}\n" for name in names).encode(errors="surrogateescape")
            breaks = np.flatnonzero(np.frombuffer(joined, np.uint8) == ord("\n"))
            ends.append(len(keys) + breaks - np.arange(len(breaks)))
            keys += joined.replace(b"\n", b"")
            lines.append(numbers)
            hashes.append(np.fromiter(map(hash, names), np.int64, len(names)))
        if not keys:
            raise UsageError(f"No files in {self._path}: its first column is empty.")
        self._note_repeats(hashes)
        if self._prefixed:
            self._notes.append(
                f"{self._prefixed:,} name(s) already start with dataset.path, so it is not added."
            )
        arrays = {"key_bytes": np.frombuffer(keys, np.uint8), "key_offsets": np.concatenate(ends)}
        return Index(arrays | {"line": np.concatenate(lines)}, self._notes)

    def _blocks(self, text: io.TextIOBase, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """The number of a block's first line, and each line's first cell."""
        lines, first = text.readlines(_BLOCK), 1
        if lines and (declared := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):  # Excel's
            lines[0], delimiter = "", declared[1] if delimiter == "auto" else delimiter
        if delimiter == "auto":
            delimiter = _guess_delimiter(lines[:_SAMPLE])
        mark = {"tab": "\t", "space": " "}.get(delimiter, delimiter)
        for block in chain([lines], iter(lambda: text.readlines(_BLOCK), [])):
            whole = "".join(block)
            if "\0" in whole:
                raise UsageError(f"{self._path} is not text. Save the list as CSV, uncompressed.")
            if '"' in whole or mark == " ":
                cells = [self._cell(line, mark, n) for n, line in enumerate(block, first)]
            else:
                cells = [line.partition(mark)[0].strip() for line in block]
            if first == 1 and any(header := cells[: _header_lines(cells[:_SAMPLE])]):
                skipped = ", ".join(repr(cell) for cell in header if cell)
                self._notes.append(f"The start of {self._path} is taken for a header: {skipped}.")
                cells[: len(header)] = [""] * len(header)
            yield first, cells
            first += len(block)

    def _cell(self, line: str, mark: str, number: int) -> str:
        line = line.lstrip(" ")
        if not line.startswith('"'):
            return line.partition(mark)[0].strip()
        end = line.find('"', 1)
        if end > 0 and line[end + 1 : end + 2] in (mark, "\n", ""):
            return line[1:end].strip()
        if line.count('"') % 2:  # csv would take all the lines that follow for this cell
            raise UsageError(f"Line {number} of {self._path} opens a quote and does not close it.")
        return next(csv.reader([line], delimiter=mark))[0].strip()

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
