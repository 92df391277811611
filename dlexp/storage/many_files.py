"""Read several whole files in one call without the GIL.

From Python, each file's `open`, `read` and `close` would hand the GIL to another thread, which
costs more than a small file takes to read and decode.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from dlexp.contracts import Allocate, Read, WholeFile
from dlexp.index import Array
from dlexp.native import call_c, compiled

_OPEN, _READ, _CLOSE, _CLOCK, _FLAGS, _MONOTONIC = range(6)


@compiled
def _read_all(
    libc: Array, names: Array, sizes: Array, starts: Array, memory: Array, done: Array
) -> Array:
    """Return when each read began, in seconds, and the last ended. Stop at any that is unusual."""
    name, target = np.int64(names.ctypes.data), np.int64(memory.ctypes.data)
    times, at = np.zeros((len(sizes) + 1, 2), np.int64), 0
    clock = np.int64(times.ctypes.data)
    call_c(libc[_CLOCK], (libc[_MONOTONIC], clock))
    for n in range(len(sizes)):
        fd = np.int64(np.int32(call_c(libc[_OPEN], (name + at, libc[_FLAGS]))))
        if fd < 0:
            break
        count = call_c(libc[_READ], (fd, target + starts[n], sizes[n] + 1))  # it may have grown
        call_c(libc[_CLOSE], (fd,))
        call_c(libc[_CLOCK], (libc[_MONOTONIC], clock + 16 * (n + 1)))
        if count != sizes[n]:
            break
        done[0] += 1
        while names[at]:
            at += 1
        at += 1
    seconds: Array = times[:, 0] + times[:, 1] / 1e9
    return seconds


class ManyFiles:
    def __init__(self, folder: str) -> None:
        self._prefix = f"{folder}/"
        libc = ctypes.CDLL(None)
        found = (
            ctypes.cast(libc[n], ctypes.c_void_p)
            for n in ("open", "read", "close", "clock_gettime")
        )
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
        self._libc = np.array(
            [*(function.value for function in found), flags, time.CLOCK_MONOTONIC]
        )
        self([], lambda size: np.empty(size, np.uint8), np.zeros(1, np.int64))  # compiles

    def __call__(
        self, reads: Sequence[Read], memory: Allocate, done: Array
    ) -> list[tuple[memoryview, float]]:
        names = os.fsencode("".join([f"{self._prefix}{read.key}\0" for read in reads]))
        sizes = [read.length for read in reads if type(read) is WholeFile and read.length > 0]
        if not len(reads) == len(sizes) == names.count(0):
            return []
        starts = [0, *accumulate([(size + mmap.PAGESIZE) & -mmap.PAGESIZE for size in sizes])]
        block = memory(starts[-1])
        places = np.array(sizes, np.int64), np.array(starts, np.int64)
        times = _read_all(self._libc, np.frombuffer(names, np.uint8), *places, block, done)
        view, took = block.data, np.diff(times[: done[0] + 1]).tolist()
        return [(view[at : at + size], s) for at, size, s in zip(starts, sizes, took, strict=False)]
