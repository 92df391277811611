"""Send batches to an XLA device, and find out when they are there."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from dlexp.contracts import Batch, Finish, Port
from dlexp.devices.moving import map_movable
from dlexp.tally import Tally

_PROBED_SHAPES = 4  # XLA compiles a probe for each, on the clock


def _tensors(batch: Batch) -> list[torch.Tensor]:
    found: list[Any] = []
    map_movable(batch, found.append)
    return [value for value in found if isinstance(value, torch.Tensor)]


def _on_host(batch: Batch) -> list[torch.Tensor]:
    return [tensor.as_subclass(torch.Tensor) for tensor in _tensors(batch)]  # it skips subclasses


class XlaPort(Port):
    def __init__(self, runtime: str, number: int | None, prefetch: int, timed: bool) -> None:
        if number is not None:
            torch_xla._XLAC._xla_set_default_device(f"xla:{number}")
        self._device = torch_xla.device()
        self.name = str(self._device)
        self.details = {
            "device": "xla",
            "xla_runtime": runtime,
            "transfer": "MpDeviceLoader" if prefetch else "plain",
        }
        self._prefetch = prefetch
        self._timed = timed
        """In a user's loop nothing waits, so that the host can trace while the device runs."""
        self._shapes: set[tuple[Any, ...]] = set()
        self._unconfirmed: list[torch.Tensor] = []

    def feed(
        self, batches: Iterator[Batch], tally: Tally, finish: Finish | None = None
    ) -> Iterator[Batch]:
        ours = Tally()  # the loader's belongs to MpDeviceLoader's thread
        pairs = self._prefetched(batches) if self._prefetch else self._plain(batches, ours)
        with closing(pairs):
            for host, tensors in pairs:
                ours.start()
                batch = self._filled(host, tensors)
                batch = finish(batch, ours) if finish else batch
                if self._timed:
                    self._await(batch, computed=finish is not None)
                ours.lap("transfer")
                del host
                yield batch
        if self._prefetch:  # most of that time is in threads that cannot be timed
            ours.seconds.pop("transfer", None)
            ours.cpu_seconds.pop("transfer", None)
        tally.add(ours)

    def _filled(self, host: Batch, tensors: list[torch.Tensor]) -> Batch:
        rest = iter(tensors)
        return map_movable(
            host, lambda v: next(rest) if isinstance(v, torch.Tensor) else v.to(self._device)
        )

    def _plain(
        self, batches: Iterator[Batch], tally: Tally
    ) -> Generator[tuple[Batch, list[torch.Tensor]], None, None]:
        for batch in batches:
            tally.start()
            tensors = xm.send_cpu_data_to_device(_on_host(batch), self._device)
            tally.lap("transfer")
            yield batch, tensors
            torch_xla.sync()  # ends the step's graph, as MpDeviceLoader does

    def _prefetched(
        self, batches: Iterator[Batch]
    ) -> Generator[tuple[Batch, list[torch.Tensor]], None, None]:
        hosts: deque[Batch] = deque()
        errors: list[BaseException] = []

        def guarded() -> Iterator[list[torch.Tensor]]:
            """MpDeviceLoader would swallow an error, and end the epoch as if it were complete."""
            try:
                for batch in batches:
                    hosts.append(batch)
                    yield _on_host(batch)
            except BaseException as error:
                errors.append(error)

        depth = {"loader_prefetch_size": self._prefetch, "device_prefetch_size": self._prefetch}
        loader = MpDeviceLoader(guarded(), self._device, **depth)
        try:
            for tensors in loader:
                yield hosts.popleft(), tensors
        finally:
            if loader._parallel_loader:
                loader._parallel_loader.close()
        if errors:
            raise errors[0]

    def _await(self, batch: Batch, computed: bool) -> None:
        """Batches of ever new shapes are waited for only at the end, by the last of them."""
        self._unconfirmed = _tensors(batch)
        shapes = tuple(tensor.shape for tensor in self._unconfirmed)
        if len(self._shapes) < _PROBED_SHAPES:
            self._shapes.add(shapes)
        if computed or shapes in self._shapes:
            self.wait()

    def end_step(self) -> None:
        torch_xla.sync(wait=True)  # that only waits until the work is launched
        xm.wait_device_ops()

    def wait(self) -> None:
        """Nothing in torch_xla waits for a transfer, except a computation that needs its data."""
        tensors, self._unconfirmed = self._unconfirmed, []
        probes = [tensor[(0,) * tensor.ndim].clone() for tensor in tensors if tensor.numel()]
        self.end_step()
        del probes  # only live tensors are computed
