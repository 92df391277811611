"""Send objects to another process, and leave their arrays where they are: in shared memory."""

import ctypes
import io
import mmap
import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import numpy as np
import torch

from dlexp.index import Array

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_ssize_t, ctypes.c_size_t)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way of pickling a tensor takes ten times as long as NumPy's."""
        if type(value) is torch.Tensor and not vars(value):
            with suppress(TypeError, RuntimeError):  # NumPy has no such type, layout or gradient
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def dumps(value: Any, in_band: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    """Pickle a worker's result. `in_band` is pickle's `buffer_callback`."""
    _Pickler(file := io.BytesIO(), 5, buffer_callback=in_band).dump(value)
    return file.getvalue()


def _mapped(descriptor: int) -> Array:
    """Map a whole file. Python's `mmap` would hold it open, for each batch that a trainer keeps."""
    size, access = os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise MemoryError(f"Cannot map a batch: {os.strerror(ctypes.get_errno())}.")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


def anonymous_file() -> int:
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
        os.ftruncate(fd := anonymous_file(), size)
        block = _mapped(fd)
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

        data = dumps(value, in_band)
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
        self._blocks: dict[int, Array] = {}
        self._unused: deque[int] = deque()

    def receive(self) -> Any:
        new, places, data = self._connection.recv()
        for name in new:
            self._blocks[name] = _mapped(fd := recv_handle(self._connection))
            os.close(fd)
        buffers = []
        for loan, name, offset, size in places:
            buffers.append(np.frombuffer(self._blocks[name].data, np.uint8, size, offset))
            weakref.finalize(buffers[-1], self._unused.append, loan).atexit = False
        return pickle.loads(data, buffers=[buffer.data for buffer in buffers])

    def unused(self) -> list[int]:
        """The loans that nothing refers to any more."""
        return [self._unused.popleft() for _ in range(len(self._unused))]
