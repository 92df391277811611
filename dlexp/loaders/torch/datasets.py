"""What a DataLoader is given. Each item is a whole batch that a worker has made."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

from dlexp.contracts import COLUMN, Opaque, Rows, Task, Whole, Work
from dlexp.errors import DlexpError
from dlexp.loaders.batcher import Piece
from dlexp.loaders.columns import check_alike, join, tensor, whole_batch
from dlexp.loaders.tasks import Outcome, portable, run
from dlexp.loaders.workers import follow_the_trainer
from dlexp.profiling import sampled
from dlexp.tally import Tally


class Order(NamedTuple):
    """An index into `TaskDataset`. It carries the epoch because workers outlive one."""

    epoch: int
    tasks: list[Task]


def start_worker(number: int) -> None:
    """A user's dataset expects to find itself in `get_worker_info()`, not our wrapper."""
    info: Any = get_worker_info()
    follow_the_trainer(info.dataset.work.scratch)
    if (dataset := getattr(info.dataset.work.source, "dataset", None)) is not None:
        object.__setattr__(info, "dataset", dataset)


class TaskDataset(Dataset[Outcome]):
    def __init__(self, work: Work) -> None:
        self.work = work

    def __getitem__(self, order: Order) -> Outcome:
        whole = isinstance(self.work.source, Whole)  # as tensors, it travels in shared memory
        return run(self.work, *order, (lambda parts: whole_batch(parts[0])) if whole else _collate)


def _collate(parts: list[Rows]) -> Rows:
    if any(name.startswith(COLUMN) for name in parts[0]):
        return join(parts)  # as tensors, a table's columns would each take a file descriptor
    check_alike(parts)
    return {name: _stacked([part[name] for part in parts]) for name in parts[0]}


def _stacked(columns: list[Any]) -> Any:
    # Ids and labels travel as arrays. As tensors, each that a trainer keeps would hold a file open.
    if all(isinstance(column, np.ndarray) and column.ndim == 1 for column in columns):
        return np.concatenate(columns)
    # In a worker, `default_collate` stacks straight into shared memory.
    return default_collate([row for column in columns for row in tensor(column)])


class StreamDataset(IterableDataset[Outcome]):
    def __init__(self, work: Work, batch_size: int, drop_last: bool) -> None:
        self.work = work
        self._batching = (batch_size, drop_last)

    def __iter__(self) -> Iterator[Outcome]:
        assert isinstance(self.work.source, Opaque)
        batches = self.work.source.stream(*self._batching)
        try:
            while True:
                with sampled(self.work.profile, "workers", profile := Tally()):
                    batch = next(batches, None)
                if batch is None:
                    return
                rows, tally = batch
                tally.add(profile)
                yield Piece(rows, len(rows["id"])), tally
        except DlexpError as error:
            yield portable(error)
