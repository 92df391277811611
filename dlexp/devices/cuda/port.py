"""Copy batches from pinned memory on a separate CUDA stream, while the training step runs."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from dlexp.contracts import Allocate, Batch, Finish, Port
from dlexp.devices.moving import map_movable
from dlexp.index import Array
from dlexp.runtime.lookahead import ahead
from dlexp.runtime.openmp import one_core_each
from dlexp.tally import Tally, live


def pinned(size: int) -> Array:
    """Allocate `size` bytes of pinned host memory, as a NumPy array."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


def _on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cuda


class CudaPort(Port):
    """Copies batches to one GPU.

    Args:
        number: The GPU's index.
        prefetch: How many batches a background thread copies ahead. With 0, each batch is copied
            when it is asked for.
    """

    backend = "cpu:gloo,cuda:nccl"

    def __init__(self, number: int, prefetch: int) -> None:
        self.name = f"cuda:{number}"
        self.details = {"device": "cuda", "gpu": torch.cuda.get_device_name(number)}
        if live.FOLDER_VARIABLE in os.environ:  # in a measured run, the timeline shows this GPU
            live.name_gpu(f"GPU-{torch.cuda.get_device_properties(number).uuid}")
        self._prefetch = prefetch
        self._limit_to_one_core = one_core_each()
        self._copies = torch.cuda.Stream(self.name)
        # The events are blocking. Otherwise a waiting thread would spin, and take a core from the
        # loader.
        self._began, self._ended = (
            torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2)
        )

    @property
    def allocate(self) -> Allocate:
        return pinned

    def feed(
        self, batches: Iterator[Batch], tally: Tally, finish: Finish | None = None
    ) -> Iterator[Batch]:
        def copies() -> Iterator[Batch]:
            if self._prefetch:  # with prefetching, this runs in the transfer thread
                # A new thread starts on GPU 0, and would create a CUDA context there.
                torch.cuda.set_device(self.name)
                self._limit_to_one_core()  # or pinning would use OpenMP threads on all cores
            for batch in batches:
                yield self._copy(batch, tally, finish)

        with closing(ahead(copies(), self._prefetch, "dlexp-transfer")) as arrived:
            for batch in arrived:
                yield map_movable(batch, self._hand_over)

    def _copy(self, batch: Batch, tally: Tally, finish: Finish | None) -> Batch:
        """Pin the batch, copy it to the GPU, apply `finish`, and wait for all of that."""
        # The outer guard restores the caller's current GPU without creating a context on it.
        with torch.cuda.device(self.name), torch.cuda.stream(self._copies):
            tally.start()
            # `pin_memory` copies only the tensors that the loader did not put in pinned buffers.
            host = map_movable(
                batch, lambda value: value.pin_memory() if _on_host(value) else value
            )
            tally.lap("pin")
            charged = sum(tally.seconds.values())
            try:
                self._began.record(self._copies)
                copied = map_movable(host, self._start_copy)
                copied = finish(copied, tally) if finish else copied
            finally:
                # Wait for the copy while `host` still keeps the loader from reusing its buffers.
                self._ended.record(self._copies)
                self._ended.synchronize()
        elsewhere = sum(tally.seconds.values()) - charged
        # `finish` may have charged part of the time to stages of its own.
        seconds = self._began.elapsed_time(self._ended) / 1000
        tally.seconds["transfer"] += max(seconds - elsewhere, 0)
        return copied

    def _start_copy(self, value: Any) -> Any:
        return value.to(self.name, non_blocking=True) if _on_host(value) else value

    def _hand_over(self, value: Any) -> Any:
        """Return one value of a batch, ready for use on the trainer's CUDA stream.

        A CUDA tensor is marked as in use by that stream. An object that is not a tensor is copied
        to the GPU here, by its own `to` method.
        """
        if not isinstance(value, torch.Tensor):
            return value.to(self.name)  # Its tensors cannot be reached, so it gets a blocking copy.
        if value.is_cuda:
            # Without this, the allocator could give the memory to a later copy while the trainer's
            # queued kernels still read it.
            value.record_stream(torch.cuda.current_stream(self.name))
        return value

    def end_step(self) -> None:
        # do not spin, since the transfer thread may be waiting too
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(self.name))
        done.synchronize()

    def wait(self) -> None:
        torch.cuda.synchronize(self.name)
