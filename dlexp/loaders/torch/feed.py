"""A map-style Dataset over tasks: each worker reads, decodes and collates whole batches."""

import warnings
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from dlexp.contracts import Batch, Rows, Task, Work
from dlexp.errors import DlexpError, StallError, UsageError
from dlexp.index import Array
from dlexp.loaders import tasks as task_runner
from dlexp.loaders.batcher import Piece, check_alike, join, rebatch, tensor
from dlexp.loaders.torch.limits import check_open_files, check_shared_memory
from dlexp.loaders.torch.starting import main_hidden, start_method
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.torch import Torch


class Order(NamedTuple):
    """An index into `TaskDataset`. It carries the epoch because workers outlive one."""

    epoch: int
    tasks: list[Task]


@dataclass(slots=True)
class _Scope:
    epoch: int
    tally: Tally
    rows: int

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty((self.rows, *shape), dtype)


class TaskDataset(Dataset[Any]):
    def __init__(self, work: Work) -> None:
        self.work = work

    def __getitem__(self, order: Order) -> tuple[Piece, Tally] | DlexpError:
        tally, parts = Tally(), []
        try:
            for task in order.tasks:
                data = task_runner.fetch(self.work, task, tally)
                scope = _Scope(order.epoch, tally, task.stop - task.start)
                if data is not None and (rows := task_runner.decode(self.work, task, data, scope)):
                    parts.append(rows)
            collated = _collate(parts) if parts else None
        except DlexpError as error:
            return error  # raised here, DataLoader would bury the message in a traceback
        tally.lap("collate")
        return Piece(collated, sum(stop - start for start, stop in order.tasks)), tally


def _collate(parts: list[Rows]) -> Rows:
    if any(len(part["id"]) != 1 for part in parts):
        return join(parts)
    check_alike(parts)
    # In a worker, `default_collate` stacks straight into shared memory.
    rows = {n: default_collate([tensor(p[n])[0] for p in parts]) for n in parts[0] if n != "id"}
    # Ids are only for the audit, and as an array they spare the batch a shared-memory segment.
    return {"id": np.concatenate([part["id"] for part in parts]), **rows}


def _unchanged(item: Any) -> Any:
    return item


class _Orders:
    """The DataLoader's sampler. It remembers the orders that are still out, to name a stall."""

    def __init__(self) -> None:
        self.orders: Iterator[Order] = iter(())
        self.out: deque[Order] = deque()

    def __iter__(self) -> Iterator[Order]:
        for order in self.orders:
            self.out.append(order)
            yield order


class TorchFeed:
    def __init__(self, options: "Torch", work: Work) -> None:
        if options.pin_memory and not torch.cuda.is_available():
            raise UsageError("loader.pin_memory=true needs a CUDA device, and there is none.")
        if options.workers:
            in_flight = options.workers * options.prefetch
            check_open_files(options.workers, in_flight)
            rows = min(options.batch_size, work.samples)
            batches = -(-work.samples // rows)
            check_shared_memory(rows * (work.source.sample_bytes or 0), min(in_flight, batches))
        # The result carries its own warning about more workers than CPUs.
        warnings.filterwarnings("ignore", "This DataLoader will create", module="torch")
        self._options = options
        self._work = work
        self._sampler = _Orders()
        self._loader: DataLoader[Any] | None = None
        self._iterator: Any = None

    def _build(self, method: str | None) -> DataLoader[Any]:
        options = self._options
        with_workers: dict[str, Any] = {
            "prefetch_factor": options.prefetch,
            "persistent_workers": options.persistent_workers,
            "in_order": options.in_order,
            "timeout": self._work.stall_timeout_s,
            "multiprocessing_context": method,
        }
        return DataLoader(
            TaskDataset(self._work),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=options.workers,
            pin_memory=options.pin_memory,
            **(with_workers if options.workers else {}),
        )

    def batches(
        self, epoch: int, tasks: Iterator[Task], tally: Tally
    ) -> Generator[Batch, None, None]:
        size = self._options.batch_size
        self._sampler.orders = (Order(epoch, run) for run in task_runner.group(tasks, size))
        self._sampler.out.clear()
        options = self._options
        starting: AbstractContextManager[None] = nullcontext()
        if self._loader is None or not options.persistent_workers:
            method = start_method(options.start_method) if options.workers else None
            self._loader = self._build(method)
            if method and options.start_method == "auto":
                starting = main_hidden(self._work)
        try:
            with starting:
                self._iterator = iter(self._loader)
            yield from rebatch((self._unpack(item, tally) for item in self._iterator), size)
        except RuntimeError as error:
            for worker in getattr(self._iterator, "_workers", ()):
                worker.terminate()  # DataLoader would wait five seconds for each that is stuck
            self.close()
            self._explain(error)
            raise
        except BaseException:
            self.close()  # or the workers would go on with an epoch that nobody wants
            raise

    def _unpack(self, item: tuple[Piece, Tally] | DlexpError, total: Tally) -> Piece:
        if isinstance(item, DlexpError):
            raise item
        self._sampler.out.popleft()
        total.add(item[1])
        return item[0]

    def _explain(self, error: RuntimeError) -> None:
        text = str(error).strip()
        if text.startswith("DataLoader timed out") and self._sampler.out:
            first = task_runner.where(self._work, self._sampler.out[0].tasks[0])
            raise StallError.after(
                self._work.stall_timeout_s, f"the batch that starts with {first}"
            )
        if text.startswith("DataLoader worker (pid"):
            raise DlexpError(f"A worker died: {error.__cause__ or text}")
        if "shared memory" in text or "No space left on device" in text:
            raise DlexpError(
                "DataLoader workers ran out of shared memory. Lower loader.workers, "
                "loader.prefetch or loader.batch_size, or enlarge /dev/shm."
            )

    def close(self) -> None:
        # DataLoader has no public way to stop its workers, short of garbage collection.
        shut_down = getattr(self._iterator, "_shutdown_workers", None)
        self._loader = self._iterator = None
        if shut_down:
            shut_down()
