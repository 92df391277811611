"""Copy from pinned memory on a stream of our own, while the trainer's stream runs the step."""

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
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


def _on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cuda


class CudaPort(Port):
    backend = "cpu:gloo,cuda:nccl"

    def __init__(self, number: int, prefetch: int) -> None:
        self.name = f"cuda:{number}"
        self.details = {"device": "cuda", "gpu": torch.cuda.get_device_name(number)}
        if live.FOLDER_VARIABLE in os.environ:  # a supervisor draws this rank's timeline
            live.name_gpu(f"GPU-{torch.cuda.get_device_properties(number).uuid}")
        self._prefetch = prefetch
        self._limit_to_one_core = one_core_each()
        self._copies = torch.cuda.Stream(self.name)
        # Blocking, or a thread that waits for one would spin, and take a core from the loader.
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
            if self._prefetch:  # then this is a thread of our own
                # A new thread is on GPU 0, and would open a context there.
                torch.cuda.set_device(self.name)
                self._limit_to_one_core()  # pinning would take every core from the workers
            for batch in batches:
                yield self._copy(batch, tally, finish)

        with closing(ahead(copies(), self._prefetch, "dlexp-transfer")) as arrived:
            for batch in arrived:
                yield map_movable(batch, self._hand_over)

    def _copy(self, batch: Batch, tally: Tally, finish: Finish | None) -> Batch:
        # The outer guard restores the caller's GPU without opening a context on it.
        with torch.cuda.device(self.name), torch.cuda.stream(self._copies):
            tally.start()
            # `pin_memory` copies only what the loader did not put into our pinned buffers.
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
                # `host` keeps the loader's buffers from being reused, until the copy has ended.
                self._ended.record(self._copies)
                self._ended.synchronize()
        elsewhere = sum(tally.seconds.values()) - charged  # by `finish`, to its own stages
        seconds = self._began.elapsed_time(self._ended) / 1000
        tally.seconds["transfer"] += max(seconds - elsewhere, 0)
        return copied

    def _start_copy(self, value: Any) -> Any:
        return value.to(self.name, non_blocking=True) if _on_host(value) else value

    def _hand_over(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.to(self.name)  # its tensors are out of reach, so it takes the safe way
        if value.is_cuda:
            # Or a later copy could get this memory while the trainer's queued work still reads it.
            value.record_stream(torch.cuda.current_stream(self.name))
        return value

    def end_step(self) -> None:
        done = torch.cuda.Event(blocking=True)  # the copying thread may be waiting too
        done.record(torch.cuda.current_stream(self.name))
        done.synchronize()

    def wait(self) -> None:
        torch.cuda.synchronize(self.name)
