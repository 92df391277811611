"""Send batches to an XLA device, and wait until they have arrived."""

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

# Waiting for a batch compiles a probe for its shapes, in measured time. This limits how many.
_PROBED_SHAPES = 4


def _tensors(batch: Batch) -> list[torch.Tensor]:
    found: list[Any] = []
    map_movable(batch, found.append)
    return [value for value in found if isinstance(value, torch.Tensor)]


def _on_host(batch: Batch) -> list[torch.Tensor]:
    # torch_xla does not transfer tensor subclasses.
    return [tensor.as_subclass(torch.Tensor) for tensor in _tensors(batch)]


class XlaPort(Port):
    """Copies batches to one XLA device.

    Args:
        runtime: "CPU" or "TPU".
        number: The device's index, or None for the default device.
        prefetch: The length of `MpDeviceLoader`'s queues. With 0, batches are copied on demand.
        timed: Whether this is a measured run, in which a batch must have arrived when it is
            yielded.
    """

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
        """False in a user's loop, where not waiting lets the host trace while the device runs."""
        self._shapes: set[tuple[Any, ...]] = set()
        self._unconfirmed: list[torch.Tensor] = []

    def feed(
        self, batches: Iterator[Batch], tally: Tally, finish: Finish | None = None
    ) -> Iterator[Batch]:
        ours = Tally()  # `tally` is being written by MpDeviceLoader's thread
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
        if self._prefetch:  # most of the transfer then happens in threads that cannot be timed
            ours.seconds.pop("transfer", None)
            ours.cpu_seconds.pop("transfer", None)
        tally.add(ours)

    def _filled(self, host: Batch, tensors: list[torch.Tensor]) -> Batch:
        """Return the host batch with its tensors replaced, in order, by their device copies."""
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
            torch_xla.sync()  # end the step's graph, as MpDeviceLoader does

    def _prefetched(
        self, batches: Iterator[Batch]
    ) -> Generator[tuple[Batch, list[torch.Tensor]], None, None]:
        hosts: deque[Batch] = deque()
        errors: list[BaseException] = []

        def guarded() -> Iterator[list[torch.Tensor]]:
            """Yield the batches' tensors, and save any error to be raised afterwards.

            MpDeviceLoader would swallow the error, and end the epoch as if it were complete.
            """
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
        """Wait until the batch has arrived, if that is cheap or `finish` has `computed` on it.

        Each new set of shapes would cost a compilation. So after the first few, such batches are
        not waited for, except that `wait` confirms the latest at the end of the epoch.
        """
        self._unconfirmed = _tensors(batch)
        shapes = tuple(tensor.shape for tensor in self._unconfirmed)
        if len(self._shapes) < _PROBED_SHAPES:
            self._shapes.add(shapes)
        if computed or shapes in self._shapes:
            self.wait()

    def end_step(self) -> None:
        torch_xla.sync(wait=True)  # this waits only until the work is launched
        xm.wait_device_ops()

    def wait(self) -> None:
        """Wait for the device, and for the transfer of the latest batch.

        torch_xla cannot wait for a transfer directly, so this computes one element of each tensor.
        """
        tensors, self._unconfirmed = self._unconfirmed, []
        probes = [tensor[(0,) * tensor.ndim].clone() for tensor in tensors if tensor.numel()]
        self.end_step()
        del probes  # XLA computes only tensors that are still referenced
