"""Send objects to another process, and leave their arrays where they are: in shared memory."""

import mmap
import os
import pickle
import tempfile
import weakref
from collections import deque
from itertools import count
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import numpy as np

from dlexp.index import Array


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # not under /dev/shm, which containers keep small
        return os.memfd_create("dlexp")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Lender:
    """The worker's side, which allocates and owns the shared memory.

    Each array that it sends is a loan. Its memory is not reused until `take_back` gets that loan.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._blocks: list[Array] = []
        self._unsent: dict[int, int] = {}
        self._lent: dict[int, pickle.PickleBuffer] = {}
        self._loans = count()

    def allocate(self, size: int) -> Array:
        os.ftruncate(fd := _anonymous_file(), size)
        block = np.frombuffer(mmap.mmap(fd, size), np.uint8)
        self._unsent[block.ctypes.data] = fd
        self._blocks.append(block)
        return block

    def send(self, value: Any) -> None:
        places, new = [], []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            view = np.frombuffer(buffer.raw(), np.uint8)
            address = view.ctypes.data
            for block in self._blocks:
                if 0 <= address - (start := block.ctypes.data) < block.size:
                    if start in self._unsent:
                        new.append((start, self._unsent.pop(start)))
                    self._lent[loan := next(self._loans)] = buffer
                    places.append((loan, start, address - start, view.size))
                    return False
            return True

        data = pickle.dumps(value, 5, buffer_callback=in_band)
        self._connection.send(([start for start, _ in new], places, data))
        for _, fd in new:
            send_handle(self._connection, fd, os.getppid())
            os.close(fd)

    def take_back(self, loans: list[int]) -> None:
        for loan in loans:
            del self._lent[loan]


class Borrower:
    """The trainer's side. It maps each block once, and notes each loan whose last array is gone."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._blocks: dict[int, mmap.mmap] = {}
        self._unused: deque[int] = deque()

    def receive(self) -> Any:
        new, places, data = self._connection.recv()
        for name in new:
            self._blocks[name] = mmap.mmap(fd := recv_handle(self._connection), 0)
            os.close(fd)
        buffers = []
        for loan, name, offset, size in places:
            buffers.append(np.frombuffer(self._blocks[name], np.uint8, size, offset))
            weakref.finalize(buffers[-1], self._unused.append, loan).atexit = False
        return pickle.loads(data, buffers=[buffer.data for buffer in buffers])

    def unused(self) -> list[int]:
        """The loans that nothing refers to any more."""
        return [self._unused.popleft() for _ in range(len(self._unused))]
