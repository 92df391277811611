"""Cut a JSON file into records, with bounded memory and in linear time.

A record is the bytes of one sample: a line, or an element of an array. Both splitters take the
file as pieces of UTF-8, and yield its records in blocks of about one piece.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import chain

from dlexp.formats.compression import Damaged, TooLarge

_BLOCK_BYTES = 1 << 17
_SEPARATORS = re.compile(r"(?:[ \t\r\n,]+|\xef\xbb\xbf)*+")
_MARGIN = 16  # a token this close to the end of the buffer may go on in the next piece
# This decoder only finds where a value ends, so it keeps no objects and converts no numbers.
_SKIPPER = json.JSONDecoder(strict=False, object_pairs_hook=len, parse_float=len, parse_int=len)


class OtherForm(ValueError):
    """The file is intact, but dlexp does not read its form. The message follows its name."""


def as_utf8(pieces: Iterator[bytes]) -> tuple[bool, Iterator[bytes]]:
    """Return whether the text is stored as UTF-8, and its pieces as UTF-8.

    A byte order mark of UTF-8 becomes spaces, so that offsets stay those of the file.
    """
    first = next(pieces, b"")
    encoding = json.detect_encoding(first)
    if encoding == "utf-8-sig":
        return True, chain([b"   " + first[3:]], pieces)
    if encoding == "utf-8" or first.startswith(b"\0\0\0\0"):  # zeros are damage, not UTF-32
        return True, chain([first], pieces)
    return False, _transcoded(chain([first], pieces), encoding)


def _transcoded(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(pieces, encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    except UnicodeError:
        raise Damaged(f"it starts like {encoding.upper()} text, but does not go on so") from None


def split_lines(pieces: Iterator[bytes], longest: int) -> Iterator[list[bytes]]:
    """Yield lists of whole lines, with their line ends. Only a line feed ends a line.

    Blank lines are included, and one item may hold many of them. `TooLarge` is raised for a line
    of more than `longest` bytes.
    """
    unfinished = io.BytesIO()
    for piece in pieces:
        start, stop = piece.find(b"\n") + 1, piece.rfind(b"\n") + 1
        unfinished.write(piece[:start] if start else piece)
        if unfinished.tell() > longest:
            raise TooLarge
        if not start:
            continue
        middle = piece[start:stop]
        lines = [middle] if middle.isspace() else io.BytesIO(middle).readlines()
        if len(middle) > longest and not middle.isspace() and max(map(len, lines)) > longest:
            raise TooLarge
        lines.insert(0, unfinished.getvalue())
        unfinished = io.BytesIO()
        unfinished.write(piece[stop:])
        yield lines
    if unfinished.tell() > longest:
        raise TooLarge
    if unfinished.tell():
        yield [unfinished.getvalue()]


def split_values(
    pieces: Iterator[bytes], longest: int, field: str | None
) -> Iterator[tuple[list[int], list[bytes]]]:
    """Yield the offsets and the bytes of records that need not lie one on each line.

    The records are the elements of the file's array, or else its top-level values. With `field`,
    they are the elements of the array that the file's object has under that key.
    """
    starts, records, size = list[int](), list[bytes](), 0
    for start, text in _Cursor(pieces, longest).records(field):
        starts.append(start)
        records.append(text.encode("latin-1"))
        size += len(text)
        if size >= _BLOCK_BYTES:
            yield starts, records
            starts, records, size = [], [], 0
    if records:
        yield starts, records


class _Cursor:
    """A position in JSON text, of which only the current value and its piece are in memory.

    The text is held as Latin-1, in which a character's index is its byte's offset. That does not
    change where values end, since all of JSON's punctuation is ASCII.
    """

    def __init__(self, pieces: Iterator[bytes], longest: int) -> None:
        self._pieces, self._longest = pieces, longest
        self._text, self._at = "", 0
        self._dropped_bytes = self._dropped_lines = 0
        self._has_ended = False

    def records(self, field: str | None) -> Iterator[tuple[int, str]]:
        if field is not None:
            while self._peek():
                yield from self._elements_under(field)
        elif self._peek() == "[":
            yield from self._elements()
            if self._peek() == "[":
                raise OtherForm(
                    "holds several JSON arrays, one after another. If each array is a sample, "
                    "convert the file with jq -c '{values: .}', and if their elements are the "
                    "samples, with jq -c '.[]'."
                )
            if self._peek():
                raise self._malformed("More text follows the array", self._at)
        else:
            while self._peek():
                yield self._take()

    def _elements(self) -> Iterator[tuple[int, str]]:
        self._at += 1
        while self._peek() != "]":
            yield self._take()
        self._at += 1

    def _elements_under(self, field: str) -> Iterator[tuple[int, str]]:
        if self._peek() != "{":
            raise OtherForm(f"is no JSON object, so dataset.json_field={field} does not apply.")
        self._at += 1
        arrays: list[str] = []
        while self._peek() != "}":
            key = self._take()[1].encode("latin-1").decode(errors="replace")
            if self._peek() != ":":
                raise self._malformed("Expecting ':' delimiter", self._at)
            self._at += 1
            if self._peek() != "[":
                self._take()
                continue
            arrays.append(str(json.loads(key, strict=False)))
            for element in self._elements():
                if arrays[-1] == field:
                    yield element
        self._at += 1
        if field not in arrays:
            raise OtherForm(
                f"has no array under dataset.json_field={field}. Its arrays are under: "
                f"{', '.join(arrays[:20]) or 'no key'}."
            )

    def _peek(self) -> str:
        """Pass over spaces, commas and byte order marks. Return the next character, if any."""
        while True:
            self._at = _SEPARATORS.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._has_ended or self._at + _MARGIN <= len(self._text):
                return self._text[self._at : self._at + 1]
            self._read(1)

    def _take(self) -> tuple[int, str]:
        """Pass over one value. Return its offset and its text."""
        while (end := self._end_of_value()) is None:
            held = len(self._text) - self._at
            if held > self._longest + _MARGIN:
                raise TooLarge
            self._read(min(held, self._longest + _MARGIN - held) + 1)  # doubling keeps time linear
        start, self._at = self._at, end
        if end - start > self._longest:
            raise TooLarge
        return self._dropped_bytes + start, self._text[start:end]

    def _end_of_value(self) -> int | None:
        """Return where the value at the cursor ends, or None if more text is needed to tell."""
        try:
            end = _SKIPPER.raw_decode(self._text, self._at)[1]
        except RecursionError:
            raise self._malformed("A value is nested too deeply", self._at) from None
        except json.JSONDecodeError as error:
            is_open_string = error.msg.startswith("Unterminated")
            if not self._has_ended and (is_open_string or error.pos + _MARGIN > len(self._text)):
                return None
            is_cut = is_open_string or error.pos >= len(self._text)
            reason = "The file ends inside a value" if is_cut else error.msg
            raise self._malformed(reason, error.pos) from None
        return end if self._has_ended or end + _MARGIN <= len(self._text) else None

    def _read(self, least: int) -> None:
        """Drop the text before the cursor, and append at least that many bytes if there are any."""
        self._dropped_bytes += self._at
        self._dropped_lines += self._text.count("\n", 0, self._at)
        parts = [self._text[self._at :]]
        while least > 0 and not self._has_ended:
            piece = next(self._pieces, None)
            self._has_ended = piece is None
            parts.append((piece or b"").decode("latin-1"))
            least -= len(parts[-1])
        self._text, self._at = "".join(parts), 0

    def _malformed(self, reason: str, at: int) -> Damaged:
        line = 1 + self._dropped_lines + self._text.count("\n", 0, at)
        return Damaged(
            f"it is no valid JSON at line {line:,} (byte {self._dropped_bytes + at:,}): {reason}"
        )
