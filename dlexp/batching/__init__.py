"""The usual ways in which a source's rows become batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from dlexp.batching.cutting import mix, rebatch
from dlexp.columns import check_alike, concatenated, is_dense, join, tensor
from dlexp.contracts import COLUMN, OWN_DATA, Adj, Batch, Batching, Piece, Rows, Shuffling, Source
from dlexp.errors import UsageError
from dlexp.seeding import batch_seed, drawing
from dlexp.tally import Tally


class StackedRows(Batching):
    """Join the tasks' columns, shuffle them within the window, and cut them into batches.

    A column of samples that differ in shape is a Python list. To pad such a column, or to collate
    in any other way, subclass this and override `collate`.
    """

    may_draw = False
    """True if collating may draw random numbers. The generators are then seeded for each batch."""

    def collate(self, batch: Batch) -> Batch:
        """Return the batch as the trainer is to get it. Its `id` must stay."""
        return batch

    def finish(self, batch: Batch, tally: Tally) -> Batch:
        """`collate`, for a subclass that also counts what the batch holds in `tally.amounts`."""
        if (collated := self.collate(batch)) is None:
            raise UsageError(f"{type(self).__name__}.collate must return the batch.")
        return collated

    def for_transfer(self, parts: list[Rows]) -> Rows:
        # As tensors, a table's columns would each take a file descriptor.
        if any(name.startswith(COLUMN) for name in parts[0]):
            return join(parts)
        check_alike(parts)
        return {name: _stacked([part[name] for part in parts]) for name in parts[0]}

    def batches(
        self, pieces: Iterable[Piece], batch_size: int, shuffling: Shuffling, tally: Tally
    ) -> Iterator[Batch]:
        if shuffling.window > 1:
            pieces = mix(pieces, shuffling.window, shuffling.seed, shuffling.epoch, tally)

        def finish(batch: Batch) -> Batch:
            if not self.may_draw:
                return self.finish(batch, tally)
            with drawing(batch_seed(shuffling.seed, shuffling.epoch, batch["id"].tolist())):
                return self.finish(batch, tally)

        return map(finish, rebatch(pieces, batch_size))


def _stacked(columns: list[Any]) -> Any:
    # Ids and labels travel as arrays. As tensors, each that a trainer keeps would hold a file open.
    if all(isinstance(column, np.ndarray) and column.ndim == 1 for column in columns):
        return np.concatenate(columns)
    if not all(map(is_dense, columns)):
        return concatenated(columns)
    # In a worker, `default_collate` stacks straight into shared memory.
    return default_collate([row for column in columns for row in tensor(column)])


class WholeBatches(Batching):
    """Pass each task's rows on as one batch, with tensors in place of arrays."""

    def for_transfer(self, parts: list[Rows]) -> Rows:
        return _with_tensors(parts[0])  # tensors travel in shared memory

    def batches(
        self, pieces: Iterable[Piece], batch_size: int, shuffling: Shuffling, tally: Tally
    ) -> Iterator[Batch]:
        return (_with_tensors(rows) for rows, _ in pieces if rows)


def _with_tensors(rows: Rows) -> Rows:
    return {name: value if name == OWN_DATA else _tensors(value) for name, value in rows.items()}


def _tensors(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(hop, Adj) for hop in value):
        return [Adj(tensor(hop.edge_index), tensor(hop.e_id), hop.size) for hop in value]
    return tensor(value)


def batching_of(source: Source) -> Batching:
    """Return the strategy that a source names, or the usual one for its kind."""
    if source.batching is not None:
        return source.batching
    return WholeBatches() if source.task_is_batch else StackedRows()
