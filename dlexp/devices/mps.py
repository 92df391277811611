"""`device=mps` uses the GPU of an Apple machine."""

from collections.abc import Iterator
from typing import Any

from dlexp.contracts import Batch, Device, Finish, Place, Port
from dlexp.errors import UsageError
from dlexp.tally import Tally


class Mps(Device):
    def count(self) -> int:
        import torch

        if not torch.backends.mps.is_available():
            raise UsageError(
                "device=mps needs an Apple GPU, and torch sees none. "
                "Use device=cpu, or device=auto for the best that there is."
            )
        return 1

    def open(self, place: Place | None = None) -> Port:
        self.count()
        return MpsPort()


class MpsPort(Port):
    """Copies each batch to the Apple GPU when it is asked for, without prefetching."""

    def __init__(self) -> None:
        self.name = "mps"
        self.details = {"device": "mps"}

    def feed(
        self, batches: Iterator[Batch], tally: Tally, finish: Finish | None = None
    ) -> Iterator[Batch]:
        from dlexp.devices.moving import map_movable

        for batch in batches:
            tally.start()
            batch = map_movable(batch, self._copy)
            if finish:
                batch = finish(batch, tally)
                self.wait()
            tally.lap("transfer")
            yield batch

    def _copy(self, value: Any) -> Any:
        if str(getattr(value, "dtype", "")) == "torch.float64":
            raise UsageError("device=mps cannot hold float64. Leave such columns out.")
        return value.to(self.name)

    def wait(self) -> None:
        import torch

        torch.mps.synchronize()
