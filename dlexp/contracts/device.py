"""What a device and a step promise."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Protocol

from dlexp.contracts.base import Allocate, Batch, Part
from dlexp.tally import Tally


class Port(Protocol):
    """One rank's open device."""

    @property
    def details(self) -> dict[str, str]: ...

    @property
    def allocate(self) -> Allocate:
        """A picklable source of the host memory that this device copies from best."""

    def feed(self, batches: Iterator[Batch], tally: Tally) -> Iterator[Batch]:
        """The batches on the device, timed as `transfer`. `id` stays on the host."""

    def wait(self) -> None:
        """Return when the device has finished all its work."""


class Device(Part):
    @abstractmethod
    def open(self) -> Port:
        """An absent device is an error."""


class Step(Part):
    @abstractmethod
    def open(self) -> Callable[[Batch], None] | None:
        """What the trainer does with each batch, or None for nothing at all."""
