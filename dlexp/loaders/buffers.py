"""Memory that is reused: fresh pages cost more than filling them does."""

import weakref
from collections import deque

import numpy as np

from dlexp.contracts import Allocate
from dlexp.index import Array


class BufferPool:
    """Lends memory, and takes it back when the last array or tensor over it is gone.

    It has no lock, since a finalizer can run in any thread at any moment. Deques are atomic.
    """

    def __init__(self, allocate: Allocate, spare: int) -> None:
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
