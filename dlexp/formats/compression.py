"""Decompress gzip, zstd, xz and bzip2. A file's first bytes tell which of them it is."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from backports import zstd

from dlexp.contracts import Bytes

ENDING = re.compile(r"\.(gz|zstd?|xz|bz2)$", re.IGNORECASE)
"""Matches the end of a compressed file's name."""

_PIECE_BYTES = 1 << 17
_INPUT_BYTES = 1 << 15
_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b"),
    # The second alternative is a skippable frame.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "bzip2": re.compile(rb"BZh[1-9]"),
}
_ZSTD_WINDOW_LOG = 31  # `zstd --long=31` uses this, the largest window that libzstd writes.
_USUAL_ZSTD_WINDOW_LOG = 27
_DECOMPRESSORS: dict[str | None, Callable[[], Any]] = {
    "zstd": lambda: zstd.ZstdDecompressor(
        options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
    ),
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
}


class Damaged(ValueError):
    """The content cannot be read. The message is a clause, such as "its gzip data ends early"."""


class TooLarge(ValueError):
    """The content is over the limit that the caller gave."""


def without_ending(name: str) -> str:
    """Return a file's name without its compression suffix: a.txt for a.txt.gz."""
    return ENDING.sub("", name)


def compression_of(start: bytes) -> str | None:
    """Return the compression of a file that starts with these bytes, or None if it has none."""
    return next((name for name, mark in _SIGNATURES.items() if mark.match(start)), None)


def has_long_window(start: bytes) -> bool:
    """Return whether a zstd file's header asks the decoder to keep over 128 MiB of its output."""
    if not start.startswith(b"\x28\xb5\x2f\xfd") or len(start) < 6:
        return False
    if start[4] & 0x20:  # The frame is a single segment, whose window is the whole content.
        try:
            size = zstd.get_frame_info(start).decompressed_size
        except zstd.ZstdError:
            return False
        return (size or 0) > 1 << _USUAL_ZSTD_WINDOW_LOG
    return 10 + (start[5] >> 3) > _USUAL_ZSTD_WINDOW_LOG


def pieces_of(file: "io.BufferedReader[Any]") -> Iterator[bytes]:
    """Yield a file's content in pieces of about 128 KiB, decompressed if it is compressed.

    All members or frames of the file are read. `Damaged` is raised if the compressed data is cut
    short or corrupt.

    Args:
        file: A binary file at its start, as in `pieces_of(open("a.jsonl.zst", "rb"))`.
    """
    compression = compression_of(file.peek(6)[:6])
    try:
        if compression in (None, "gzip"):
            plain = gzip.GzipFile(fileobj=file) if compression else file
            yield from iter(partial(plain.read, _PIECE_BYTES), b"")
        else:
            yield from _gathered(_streams(file, _DECOMPRESSORS[compression]))
    except EOFError:
        raise Damaged(f"its {compression} data ends early, so the file is incomplete") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        # gzip and bz2 report damage as an OSError. A failed read has an errno, or is a timeout.
        if not compression or isinstance(error, TimeoutError) or getattr(error, "errno", None):
            raise
        raise Damaged(f"its {compression} data is damaged ({error})") from None


def _streams(
    file: "io.BufferedReader[Any]", new_decompressor: Callable[[], Any]
) -> Iterator[bytes]:
    """Yield the content of each stream in a file. Zeros may pad the streams.

    `LZMAFile` and `BZ2File` would not do: they take a later stream that is padded or damaged for
    trailing garbage, and end there without an error.
    """
    data = b""
    while data := data or file.read(_INPUT_BYTES):
        if not (data := data.lstrip(b"\0")):
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or file.read(_INPUT_BYTES)):
                raise EOFError
            yield decompressor.decompress(data, _PIECE_BYTES)
            data = b""
        data = decompressor.unused_data


def _gathered(parts: Iterator[bytes]) -> Iterator[bytes]:
    """Join short parts, so that the first piece is long enough to tell what a file holds."""
    held, size = list[bytes](), 0
    for part in filter(None, parts):
        held.append(part)
        size += len(part)
        if size >= _PIECE_BYTES:
            yield b"".join(held)
            held, size = [], 0
    if held:
        yield b"".join(held)


def decompressed(data: Bytes, limit: float) -> bytes:
    """Return the content of a whole compressed file, or raise `Damaged` or `TooLarge`.

    Args:
        data: The file's bytes, as in `decompressed(gzip.compress(b"text"), 400e6)`.
        limit: The most bytes to decompress.
    """
    if compression_of(bytes(data[:6])) is None:
        raise Damaged("its name says that it is compressed, but it is no gzip, zstd, xz or bzip2")
    content = io.BytesIO()
    for piece in pieces_of(io.BufferedReader(io.BytesIO(data))):
        content.write(piece)
        if content.tell() > limit:
            raise TooLarge
    return content.getvalue()
