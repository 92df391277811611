"""`device=auto` picks the first of CUDA, MPS, a TPU and the CPU that this machine has."""

from contextlib import suppress
from importlib.util import find_spec

from dlexp.contracts import Device, Place, Port
from dlexp.devices.cpu import Cpu
from dlexp.devices.cuda import Cuda
from dlexp.devices.mps import Mps
from dlexp.devices.prefetching import Prefetching
from dlexp.devices.xla import Xla, runtime
from dlexp.errors import UsageError


class Auto(Prefetching):
    def _best(self) -> Device:
        for device in (Cuda(prefetch=self.prefetch), Mps()):
            with suppress(UsageError):
                device.count()
                return device
        if find_spec("torch_xla") and find_spec("libtpu") and runtime() == "TPU":
            return Xla(prefetch=self.prefetch)
        return Cpu()

    def count(self) -> int:
        return self._best().count()

    def open(self, place: Place | None = None) -> Port:
        return self._best().open(place)
