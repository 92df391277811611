"""A stand-in for CUDA, whose copies happen as late as the rules allow."""

import ctypes
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import torch


class LateCuda:
    """A copy reads its source by address, and only when an event after it is waited for.

    As in CUDA, each thread begins on GPU 0, leaving a stream's block selects the thread's earlier
    GPU and so opens a context there, and only a tensor on a GPU takes `record_stream`.
    """

    def __init__(self, patch, gpu=0):
        self.contexts, self.pinning_threads, self._thread = set(), set(), threading.local()
        self._gpu, self._thread.gpu = gpu, gpu
        self.queued, self.copied, self.guarded = [], 0, []
        self.copies, self.trainer = object(), object()
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: gpu + 1,
            "current_device": self._current,
            "set_device": self._select,
            "device": self._guard,
            "get_device_name": lambda number: "stand-in",
            "get_device_properties": lambda number: SimpleNamespace(uuid=f"uuid-{number}"),
            "Stream": lambda device: self.copies,
            "current_stream": lambda device: self.trainer,
            "stream": self._in_stream,
            "Event": lambda **options: _Event(self),
        }.items():
            patch.setattr(torch.cuda, name, value)
        self.pinned_buffers = 0
        empty, to = torch.empty, torch.Tensor.to

        def pinning(*size, pin_memory=False, **options):
            self.pinned_buffers += pin_memory
            return empty(*size, **options)

        def moving(tensor, where, *more, non_blocking=False, **options):
            if where != f"cuda:{gpu}":
                return to(tensor, where, *more, non_blocking=non_blocking, **options)
            assert non_blocking, "a blocking copy would hold the step up"
            return self._start_copy(tensor)

        patch.setattr(torch, "empty", pinning)
        patch.setattr(torch.Tensor, "to", moving)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor))
        patch.setattr(torch.Tensor, "is_cuda", property(lambda t: "on_gpu" in vars(t)))
        patch.setattr(torch.Tensor, "record_stream", lambda t, stream: self._record(t, stream))

    def _current(self):
        return getattr(self._thread, "gpu", 0)

    def _select(self, device):
        self._thread.gpu = int(str(device).removeprefix("cuda:"))
        self.contexts.add(self._thread.gpu)

    @contextmanager
    def _guard(self, device):
        before = self._current()
        self._select(device)
        yield
        self._thread.gpu = before

    @contextmanager
    def _in_stream(self, stream):
        before = self._current()
        self._select(self._gpu)
        yield
        self._select(before)

    def _pin(self, tensor):
        self.pinning_threads.add(torch.get_num_threads())
        return tensor

    def _record(self, tensor, stream):
        if not tensor.is_cuda:
            raise NotImplementedError("aten::record_stream has no CPU kernel")
        self.guarded.append(stream)

    def _start_copy(self, tensor):
        target = torch.full_like(tensor, 77)
        target.on_gpu = True
        self.queued.append((target, tensor.data_ptr()))
        return target


class _Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        self.covers = len(self.cuda.queued) if stream is self.cuda.copies else 0

    def synchronize(self):
        time.sleep(0.005)  # time for the loader to fill any buffer that it got back
        for _ in range(self.covers):
            target, address = self.cuda.queued.pop(0)
            ctypes.memmove(target.data_ptr(), address, target.nbytes)
        self.cuda.copied += 1

    def elapsed_time(self, later):
        """A millisecond for each copy that was started between the two."""
        return float(later.covers - self.covers)
