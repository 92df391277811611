"""Batch memory that is reused: fresh pages cost more than filling them does."""

import threading
import weakref
from collections import deque

import numpy as np

from dlexp.contracts import Allocate
from dlexp.index import Array


class BufferPool:
    """Lends memory, and takes it back when the last array or tensor over it is gone."""

    def __init__(self, allocate: Allocate, spare: int) -> None:
        self._allocate = allocate
        self._lock = threading.Lock()
        # Finalizers run in any thread at any time, even under our lock, so they only append.
        self._free: deque[Array] = deque(maxlen=spare)

    def take(self, size: int) -> Array:
        memory = self._reuse(size)
        if memory is None:
            memory = self._allocate(size)
        # Through a memoryview, so that views of `lent` keep `lent` alive and not just `memory`.
        lent = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lent, self._free.append, memory).atexit = False
        return lent

    def _reuse(self, size: int) -> Array | None:
        with self._lock:
            free = sorted((self._free.pop() for _ in range(len(self._free))), key=len)
            best = next((i for i, memory in enumerate(free) if len(memory) >= size), None)
            memory = None if best is None else free.pop(best)
            self._free.extend(free)
            return memory
