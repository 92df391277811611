"""The datasets that dlexp gives to a DataLoader. Each item is a whole batch, made by a worker."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from dlexp.contracts import Piece, Task, Work
from dlexp.errors import DlexpError
from dlexp.loaders.tasks import Outcome, run
from dlexp.loaders.torch.transfer import stacked_rows, whole_batch
from dlexp.loaders.workers import follow_the_trainer, portable
from dlexp.seeding import derive, drawing, own_globals
from dlexp.tally import Tally
from dlexp.tally.profiling import sampled


class Order(NamedTuple):
    """An index into `TaskDataset`. It carries the epoch because a worker may outlive an epoch."""

    epoch: int
    tasks: list[Task]


def start_worker(number: int) -> None:
    """Set up a worker, and put the user's dataset into `get_worker_info()` in place of ours."""
    info: Any = get_worker_info()
    follow_the_trainer(info.dataset.work.scratch)
    info.dataset.work.pulse.join()
    own_globals()
    if (dataset := info.dataset.work.source.dataset) is not None:
        object.__setattr__(info, "dataset", dataset)


class TaskDataset(Dataset[Outcome]):
    """A map-style dataset whose item for an `Order` is the decoded rows of its tasks."""

    def __init__(self, work: Work) -> None:
        self.work = work

    def __getitem__(self, order: Order) -> Outcome:
        collate = whole_batch if self.work.source.task_is_batch else stacked_rows
        return run(self.work, order.epoch, order.tasks, collate)


class StreamDataset(IterableDataset[Outcome]):
    """An iterable dataset that batches the samples of a user's IterableDataset."""

    def __init__(self, work: Work, batch_size: int, drop_last: bool) -> None:
        self.work = work
        self._batching = (batch_size, drop_last)
        self._passes = 0

    def __iter__(self) -> Iterator[Outcome]:
        """Yield the batches. A stream has no ids, so a worker draws by its seed and the pass."""
        info = get_worker_info()
        self._passes += 1  # a persistent worker keeps its seed from pass to pass
        # As in a DataLoader, `torch.initial_seed() - info.id` is the same in all workers. Datasets
        # use that to shuffle their shards alike before each worker takes its share.
        seed = derive(info.seed - info.id, self._passes) + info.id if info else None
        with nullcontext() if seed is None else drawing(seed):
            yield from self._outcomes()

    def _outcomes(self) -> Iterator[Outcome]:
        assert self.work.source.opaque is not None
        batches = self.work.source.opaque.iterate(*self._batching)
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
