"""Batches stay in host memory."""

from collections.abc import Iterator

import numpy as np

from dlexp.contracts import Batch, Device
from dlexp.index import Array
from dlexp.tally import Tally


class Cpu(Device):
    def open(self) -> "HostPort":
        return HostPort()


class HostPort:
    @property
    def details(self) -> dict[str, str]:
        return {"device": "cpu"}

    @staticmethod
    def allocate(size: int) -> Array:
        return np.empty(size, np.uint8)

    def feed(self, batches: Iterator[Batch], tally: Tally) -> Iterator[Batch]:
        tally.seconds["transfer"] = 0.0  # known to be nothing, which is not the same as unknown
        return batches

    def wait(self) -> None:
        """Nothing runs in the background."""
