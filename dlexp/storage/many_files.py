"""Read several whole local files in one compiled call that does not hold the GIL.

In Python, each file's `open`, `read` and `close` would hand the GIL to another thread. Those
hand-overs cost more than reading and decoding a small file.
"""

import ctypes
import mmap
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import numpy as np

from dlexp.contracts import Allocate, Read, WholeFile
from dlexp.index import Array
from dlexp.native import call_c, compiled

_OPEN, _READ, _CLOSE, _CLOCK, _FSTAT, _FLAGS, _MONOTONIC, _MTIME = range(8)
_STAT_WORDS = 64  # enough 8-byte words for `struct stat` on any system


@compiled
def _read_all(
    libc: Array, names: Array, sizes: Array, starts: Array, memory: Array, done: Array
) -> tuple[Array, Array]:
    """Read the files into `memory`, and stop at the first that fails or has an unexpected size.

    `done[0]` counts the files that were read. The first result has the time at which each read
    began and the last one ended, in seconds. The second has each file's modification time after its
    read, in nanoseconds.
    """
    info, modified = np.zeros(_STAT_WORDS, np.int64), np.zeros(len(sizes), np.int64)
    name, target = np.int64(names.ctypes.data), np.int64(memory.ctypes.data)
    times, at = np.zeros((len(sizes) + 1, 2), np.int64), 0
    clock = np.int64(times.ctypes.data)
    call_c(libc[_CLOCK], (libc[_MONOTONIC], clock))
    for n in range(len(sizes)):
        fd = np.int64(np.int32(call_c(libc[_OPEN], (name + at, libc[_FLAGS]))))
        if fd < 0:
            break
        # Asking for one extra byte reveals a file that has grown.
        count = call_c(libc[_READ], (fd, target + starts[n], sizes[n] + 1))
        if libc[_MTIME]:
            info[:] = 0
            call_c(libc[_FSTAT], (fd, np.int64(info.ctypes.data)))
            modified[n] = info[libc[_MTIME]] * 1_000_000_000 + info[libc[_MTIME] + 1]
        call_c(libc[_CLOSE], (fd,))
        call_c(libc[_CLOCK], (libc[_MONOTONIC], clock + 16 * (n + 1)))
        if count != sizes[n]:
            break
        done[0] += 1
        while names[at]:
            at += 1
        at += 1
    seconds: Array = times[:, 0] + times[:, 1] / 1e9
    return seconds, modified


def _find_mtime(libc: ctypes.CDLL) -> int:
    """Return the 8-byte word of `struct stat` at which the modification time starts, or 0.

    The layout differs between systems, so this calls `fstat` on a file with a known time and
    searches the result. 0 means unknown, as with glibc before 2.33, which does not export `fstat`.
    """
    if not hasattr(libc, "fstat"):
        return 0
    known, info = (1_234_567_890, 0), (ctypes.c_int64 * _STAT_WORDS)()
    with suppress(OSError, ValueError), tempfile.TemporaryFile() as file:
        os.utime(file.fileno(), (0, known[0]))
        libc.fstat(file.fileno(), info)
        return [*pairwise(info)].index(known)
    return 0


class ManyFiles:
    """Reads a group of files of one local folder. It is what `Folder.many_reader` returns."""

    def __init__(self, folder: str) -> None:
        self._prefix = f"{folder}/"
        libc = ctypes.CDLL(None)
        self._mtime_word = _find_mtime(libc)
        names = ("open", "read", "close", "clock_gettime")
        addresses = [ctypes.cast(libc[name], ctypes.c_void_p).value for name in names]
        fstat = ctypes.cast(libc.fstat, ctypes.c_void_p).value if self._mtime_word else 0
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
        self._libc = np.array([*addresses, fstat, flags, time.CLOCK_MONOTONIC, self._mtime_word])
        # compile the kernel now
        self([], lambda size: np.empty(size, np.uint8), np.zeros(1, np.int64))

    def __call__(
        self, reads: Sequence[Read], memory: Allocate, done: Array
    ) -> tuple[list[tuple[memoryview, float]], list[str]]:
        """Read the files, and return the bytes and seconds of each, and their versions.

        The results end before the first file that fails, and are empty unless every read is for a
        whole, non-empty file. The caller reads the rest with `Store.read`, which explains failures.
        """
        names = os.fsencode("".join([f"{self._prefix}{read.key}\0" for read in reads]))
        sizes = [read.length for read in reads if type(read) is WholeFile and read.length > 0]
        if not len(reads) == len(sizes) == names.count(0):
            return [], []
        starts = [0, *accumulate([(size + mmap.PAGESIZE) & -mmap.PAGESIZE for size in sizes])]
        block = memory(starts[-1])
        places = np.array(sizes, np.int64), np.array(starts, np.int64)
        times, modified = _read_all(
            self._libc, np.frombuffer(names, np.uint8), *places, block, done
        )
        view, took = block.data, np.diff(times[: done[0] + 1]).tolist()
        mtimes = modified.tolist() if self._mtime_word else self._mtimes(reads[: done[0]])
        versions = [f"{size} {mtime}" for size, mtime in zip(sizes, mtimes, strict=False)]
        parts = zip(starts, sizes, took[: len(versions)], strict=False)
        found = [(view[at : at + size], seconds) for at, size, seconds in parts]
        return found, versions[: len(found)]

    def _mtimes(self, reads: Sequence[Read]) -> list[int]:
        """Return the files' modification times from `os.stat`, up to the first missing file."""
        mtimes = []
        with suppress(OSError):
            for read in reads:
                mtimes.append(os.stat(self._prefix + read.key).st_mtime_ns)
        return mtimes
