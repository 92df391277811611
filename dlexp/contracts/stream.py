"""The contract of a stream stage, and the pieces and checkpoints that pass through the stream."""

from collections.abc import Iterable
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from dlexp.contracts.base import Batch, Rows
from dlexp.tally import Tally

In = TypeVar("In")
Out = TypeVar("Out")


class Piece(NamedTuple):
    """The decoded rows of some consecutive tasks. A loader yields these."""

    rows: Rows | None
    """The rows are fewer than `planned` if samples were skipped, and None if all were."""
    planned: int


class Stage(Generic[In, Out]):
    """One link of the stream. It takes items one at a time, and gives any number for each.

    A stage that the key `stages` names takes and gives batches, before they are collated. dlexp
    builds it anew for each pass, and one thread at a time calls it. A column may still be a list
    here, even if collating makes a tensor of it.

    Example:
        class EvenLabels(Stage):
            def process(self, batch):
                rows = [at for at, label in enumerate(batch["label"]) if label % 2 == 0]
                yield {
                    name: [column[at] for at in rows] if isinstance(column, list) else column[rows]
                    for name, column in batch.items()
                }
    """

    keeps_rows: ClassVar[bool] = False
    """True if the stage gives exactly one batch for each that it takes, with the same ids.

    Otherwise its rows are cut into batches again, whose number is not known beforehand.
    """
    stateless: ClassVar[bool] = False
    """True if the stage's output for a batch never depends on earlier batches."""

    def start(self, epoch: int, tally: Tally) -> None:
        """Prepare for a pass. dlexp calls this before the first item.

        Args:
            epoch: The epoch's number.
            tally: The pass's counters. The result stores what the stage adds to `tally.counts`.

        Example:
            stage.start(0, Tally())
        """

    def process(self, item: In) -> Iterable[Out]:
        """Take the next item, and return or yield the items that are now ready.

        Args:
            item: For a user's stage, a batch as a dict of columns that has not been collated yet.

        Example:
            ready = list(stage.process(batch))
        """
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
        """Continue from a saved state. dlexp calls this after `start`, and before any item.

        Args:
            state: A value that `state` returned.

        Example:
            resumed.restore(stage.state())
        """
        if state:
            raise NotImplementedError(f"{type(self).__name__} has a state, and no `restore`.")


class Checkpoint(NamedTuple):
    """A point in a rank's epoch from which the user's stages can run again."""

    digest: int
    """A checksum of the stages' config."""
    rank: int
    step: int
    """The number of batches that had gone into the stages at this point."""
    rows: int
    """The number of rows that had come out of the stages at this point."""
    states: str | None
    """Each stage's state by its name, as JSON. None stands for the start of the epoch."""


class Batching(Protocol):
    """The interface that collates a source's batches. Subclass `dlexp.batching.StackedRows`
    for it."""

    may_draw: bool

    def finish(self, batch: Batch, tally: Tally) -> Batch: ...
