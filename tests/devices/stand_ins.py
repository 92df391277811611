"""A stand-in for CUDA, whose copies happen as late as the rules allow."""

import ctypes
import time
from contextlib import nullcontext

import torch


class LateCuda:
    """A copy reads its source by address, and only when an event after it is waited for."""

    def __init__(self, patch):
        self.queued, self.copied, self.guarded = [], 0, []
        self.copies, self.trainer = object(), object()
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_name": lambda number: "stand-in",
            "Stream": lambda device: self.copies,
            "current_stream": lambda device: self.trainer,
            "stream": nullcontext,
            "Event": lambda **options: _Event(self),
        }.items():
            patch.setattr(torch.cuda, name, value)
        self.pinned_buffers = 0
        empty, to = torch.empty, torch.Tensor.to

        def pinning(*size, pin_memory=False, **options):
            self.pinned_buffers += pin_memory
            return empty(*size, **options)

        def moving(tensor, where, *more, non_blocking=False, **options):
            if where != "cuda:0":
                return to(tensor, where, *more, non_blocking=non_blocking, **options)
            assert non_blocking, "a blocking copy would hold the step up"
            return self._start_copy(tensor)

        patch.setattr(torch, "empty", pinning)
        patch.setattr(torch.Tensor, "to", moving)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        patch.setattr(torch.Tensor, "record_stream", lambda _, stream: self.guarded.append(stream))

    def _start_copy(self, tensor):
        target = torch.full_like(tensor, 77)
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
