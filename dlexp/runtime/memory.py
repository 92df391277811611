"""Memory that is reused: fresh pages cost more than filling them does."""

import math
import mmap
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from dlexp.index import Array


def page_aligned(size: int) -> Array:
    """AMD CPUs copy from the page cache three times as slowly to an address just past a page
    boundary, which is where malloc puts a large block."""
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    return memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]


def typed(allocate: Callable[[int], Array], shape: tuple[int, ...], dtype: Any) -> Array:
    return np.ndarray(shape, dtype, allocate(math.prod(shape) * np.dtype(dtype).itemsize))


def shared_tensor(array: Array) -> Any:
    """A tensor over an index's read-only memory. Never hand it to a user."""
    with warnings.catch_warnings(action="ignore"):
        return import_module("torch").from_numpy(array)


def carving(allocate: Callable[[int], Array], block: int) -> Callable[[int], Array]:
    """Hands out `block` bytes at a time in pieces that each start a page. For one thread."""
    rest: Array = np.empty(0, np.uint8)

    def take(size: int) -> Array:
        nonlocal rest
        whole = rest if size <= len(rest) else allocate(max(size, block))
        rest = whole[size + -size % mmap.PAGESIZE :]
        return whole[:size]

    return take


class BufferPool:
    """Lends memory, and takes it back when the last array or tensor over it is gone.

    It has no lock, since a finalizer can run in any thread at any moment. Deques are atomic.
    """

    def __init__(self, allocate: Callable[[int], Array], spare: int) -> None:
        self._allocate = allocate
        self._spare = spare
        self._free: dict[int, deque[Array]] = {}

    def take(self, size: int) -> Array:
        # Sizes are rounded up to a power of two, so that files or batches that differ can share.
        # Pages that are never touched cost nothing.
        order = max(size - 1, 0).bit_length()
        free = self._free.setdefault(order, deque(maxlen=self._spare))
        try:
            memory = free.pop()
        except IndexError:
            memory = self._allocate(1 << order)
        # Through a memoryview, so that views of `lent` keep `lent` alive and not just `memory`.
        lent = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lent, free.append, memory).atexit = False
        return lent
