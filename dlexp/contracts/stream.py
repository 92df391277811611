"""What passes from a loader to the device, and what a stage on that way promises."""

from collections.abc import Iterable
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from dlexp.contracts.base import Batch, Rows
from dlexp.tally import Tally

In = TypeVar("In")
Out = TypeVar("Out")


class Piece(NamedTuple):
    """The decoded rows of some consecutive tasks. A loader yields these."""

    rows: Rows | None
    """There are fewer rows than `planned` if samples were skipped, and None if all were."""
    planned: int


class Stage(Generic[In, Out]):
    """One link of the stream. It takes items one at a time, and gives any number for each.

    A stage that the key `stages` names takes and gives batches, before they are collated. dlexp
    builds it anew for each pass, and one thread at a time calls it.

    Example:
        class EvenLabels(Stage):
            def process(self, batch):
                keep = batch["label"] % 2 == 0
                yield {name: column[keep] for name, column in batch.items()}
    """

    keeps_rows: ClassVar[bool] = False
    """True if it gives exactly one batch for each that it takes, with the same ids.

    Otherwise its rows are cut into batches again, whose number is not known beforehand.
    """
    stateless: ClassVar[bool] = False
    """True if what it gives for a batch never depends on earlier batches."""

    def start(self, epoch: int, tally: Tally) -> None:
        """Prepare for a pass. What the stage adds to `tally.counts` is stored in the result."""

    def process(self, item: In) -> Iterable[Out]:
        """Take the next item, and return or yield the items that are now ready."""
        raise NotImplementedError(f"{type(self).__name__} must define `process`.")

    def finish(self) -> Iterable[Out]:
        """Return or yield the items that the stage still holds at the end of the epoch."""
        return ()

    def state(self) -> dict[str, Any] | None:
        """Return JSON data from which `restore` can go on, or None if there is none right now.

        A pass resumes from the latest point at which no stage returned None, and runs the stages
        again from there. With this default, that point is the start of the epoch.
        """
        return {} if self.stateless else None

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from what `state` returned. This is called after `start`, before any item."""
        if state:
            raise NotImplementedError(f"{type(self).__name__} has a state, and no `restore`.")


class Checkpoint(NamedTuple):
    """A point in a rank's epoch from which the user's stages can run again."""

    digest: int
    """A checksum of the stages' config."""
    rank: int
    step: int
    """How many batches had gone into the stages."""
    rows: int
    """How many rows had come out of them."""
    states: str | None
    """Each stage's state by its name, as JSON. None stands for the start of the epoch."""


class Batching(Protocol):
    """How a source's batches are collated. Subclass `dlexp.batching.StackedRows` to make one."""

    may_draw: bool

    def finish(self, batch: Batch, tally: Tally) -> Batch: ...
