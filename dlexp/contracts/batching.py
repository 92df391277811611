"""How a source's decoded rows become batches. `dlexp.batching` has the usual ways."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dlexp.contracts.base import Batch, Rows
from dlexp.tally import Tally


class Piece(NamedTuple):
    """The decoded rows of some consecutive tasks."""

    rows: Rows | None
    """Fewer than `planned` if samples were skipped, and None if all were."""
    planned: int


class Shuffling(NamedTuple):
    """How to shuffle decoded rows. A `window` of 0 or 1 leaves them in order."""

    window: int
    seed: int
    epoch: int


class Batching(ABC):
    """A strategy that a source names as its `batching`. It must be picklable and keep no state."""

    @abstractmethod
    def for_transfer(self, parts: list[Rows]) -> Rows:
        """Join the rows of several tasks, in the form that leaves a DataLoader worker fastest."""

    @abstractmethod
    def batches(
        self, pieces: Iterable[Piece], batch_size: int, shuffling: Shuffling, tally: Tally
    ) -> Iterator[Batch]:
        """Yield the epoch's batches. One thread of the trainer's process calls this.

        Cut at every `batch_size` planned rows, however many were skipped, so that all ranks
        give the same number of batches. Keep no reference to a batch once it is yielded.
        """
