"""The base class of a source's `batching`, which collates each batch after it has been cut."""

from dlexp.contracts import Batch
from dlexp.errors import UsageError
from dlexp.tally import Tally


class StackedRows:
    """Collates a batch whose columns have been stacked. It must be picklable and keep no state.

    A column of samples that differ in shape is a Python list. To pad such a column, or to collate
    in any other way, override `collate` and make an instance the source's `batching`.

    Example:
        class Padded(StackedRows):
            def collate(self, batch):
                return batch | {"tokens": pad_sequence(batch["tokens"], batch_first=True)}
    """

    may_draw = False
    """True if collating may draw random numbers. The generators are then seeded for each batch."""

    def collate(self, batch: Batch) -> Batch:
        """Return the batch as the trainer is to get it. The column `id` must stay.

        Args:
            batch: A dict of columns, with one row for each sample.

        Example:
            return batch | {"tokens": pad_sequence(batch["tokens"], batch_first=True)}
        """
        return batch

    def finish(self, batch: Batch, tally: Tally) -> Batch:
        """Call `collate`. Override this to count what the batch holds in `tally.amounts` too."""
        if (collated := self.collate(batch)) is None:
            raise UsageError(f"{type(self).__name__}.collate must return the batch.")
        return collated
