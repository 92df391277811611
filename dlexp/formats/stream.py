"""Open a stored object as a seekable file, for libraries that need one, such as tarfile."""

import io
from collections.abc import Callable
from typing import Any

from dlexp.contracts import Bytes, Read, Store


class _Raw(io.RawIOBase):
    def __init__(self, read: Callable[[Read], Bytes], key: str, size: int, piece: int) -> None:
        self._read, self._key, self._size, self._piece, self._at = read, key, size, piece, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._size - self._at, self._piece)) <= 0:
            return 0
        buffer[:size] = self._read(Read(self._key, self._at, size))
        self._at += size
        return size


def open_key(store: Store, key: str, size: int, piece: int = 1 << 24) -> "io.BufferedReader[_Raw]":
    """Return a buffered file for the `size` bytes of `key`. It fetches `piece` bytes at a time."""
    return open_ranges(store.read, key, size, piece)


def open_ranges(
    read: Callable[[Read], Bytes], key: str, size: int, piece: int
) -> "io.BufferedReader[_Raw]":
    return io.BufferedReader(_Raw(read, key, size, piece), piece)
