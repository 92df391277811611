"""What a device and a step promise."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

from dlexp.contracts.base import Allocate, Batch, Part
from dlexp.memory import page_aligned
from dlexp.tally import Tally

Finish = Callable[[Batch, Tally], Batch]
"""What a dataset still does to a batch once that is on the device."""


class Place(NamedTuple):
    """Which rank this is: among all of them, and among those of its node."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1
    node: int = 0


class Port(ABC):
    """One rank's open device."""

    name: str
    """As torch knows it, such as `cuda:1`."""
    details: dict[str, str]
    backend = "gloo"
    """Of the ranks' process group."""

    @property
    def allocate(self) -> Allocate:
        """A picklable source of the host memory that this device copies from best."""
        return page_aligned

    @abstractmethod
    def feed(
        self, batches: Iterator[Batch], tally: Tally, finish: Finish | None = None
    ) -> Iterator[Batch]:
        """Each batch once it has arrived, timed as `transfer`. `id` stays on the host.

        When this ends or is closed, no thread is inside `batches` any more.
        """

    def wait(self) -> None:  # noqa: B027
        """Return when the device has finished all its work."""

    def end_step(self) -> None:
        """Return when it has finished the step's work. Copies of later batches may go on."""
        self.wait()


class Device(Part):
    several: ClassVar[bool] = False
    """Whether a machine can have more than one."""

    def count(self) -> int:
        """How many this machine has. It is asked in a process of its own."""
        return 1

    @abstractmethod
    def open(self, place: Place | None = None) -> Port:
        """With no place, the device that the calling program uses. An absent one is an error."""


@runtime_checkable
class Emulated(Protocol):
    """An open step that stands in for an accelerator's work."""

    overrun_s: float
    """How much longer its calls have taken so far than that work. An accelerator would be idle."""


class Step(Part):
    barrier: bool = False

    def usual_batch_size(self) -> int | None:
        """What `loader.batch_size=auto` stands for, if the step has a say."""
        return None

    @abstractmethod
    def open(self, port: Port) -> Callable[[Batch], None] | None:
        """What the trainer does with each batch, or None for nothing at all.

        It returns when the work is done, and not when it is queued.
        """
