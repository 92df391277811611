"""Run a DataLoader, and explain its failures."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from dlexp.contracts import Piece, Tasks, Work, group
from dlexp.errors import DlexpError, StallError, UsageError
from dlexp.loaders.batcher import PieceFeed, Supply
from dlexp.loaders.draws import own_draws, worker_seeds
from dlexp.loaders.reading import where
from dlexp.loaders.starting import CannotStart, default_method, main_hider, packed, start_method
from dlexp.loaders.tasks import unpack
from dlexp.loaders.torch.datasets import Order, StreamDataset, TaskDataset, start_worker
from dlexp.loaders.torch.limits import check_open_files, check_shared_memory
from dlexp.loaders.workers import (
    end_dataloader,
    kill_workers,
    notice_deaths,
    shortage,
    starting_a_dataloader,
)
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.torch import Torch

_ONLY_WHILE_SPAWNING = "through inheritance"
"""multiprocessing says this of its own locks and values, which pickle only as a process starts."""


def _unchanged(item: Any) -> Any:
    return item


class _Orders:
    """The DataLoader's sampler. It remembers the unanswered orders, to name one in a stall."""

    def __init__(self) -> None:
        self.orders: Iterator[Order] = iter(())
        self.out: deque[Order] = deque()

    def __iter__(self) -> Iterator[Order]:
        for order in self.orders:
            self.out.append(order)
            yield order


class TorchFeed(PieceFeed):
    """The feed that runs a DataLoader. Each item is a run of tasks, which a worker reads and
    decodes."""

    def __init__(self, options: "Torch", work: Work) -> None:
        if options.pin_memory and not torch.cuda.is_available():
            raise UsageError("loader.pin_memory=true needs a CUDA device, and there is none.")
        if options.workers:
            in_flight = options.workers * options.prefetch
            check_open_files(options.workers, in_flight)
            rows = min(options.batch_size, work.samples)
            batches = -(-work.samples // rows)
            check_shared_memory(rows * (work.source.sample_bytes or 0), min(in_flight, batches))
        self.ordered = options.in_order or not options.workers
        self.batch_size = options.batch_size
        self._owner = os.getpid()
        self._options = options
        self._work = work
        self._sampler = _Orders()
        self._loader: DataLoader[Any] | None = None
        self._iterator: Any = None
        self._sent: bytes | None = None
        """A digest of the user's objects as the workers got them, if they were spawned."""
        self._stream = None
        opaque = work.source.opaque
        if opaque is not None and opaque.iterable:
            self._stream = StreamDataset(work, options.batch_size, options.drop_last)
            self._limited = work.samples < work.source.blocks().rows
            self.audit = "count" if opaque.length and not options.drop_last else "none"

    @property
    def has_worker_processes(self) -> bool:
        return not getattr(self._iterator, "_shutdown", True) and self._loader is not None

    def _build(self, method: str | None, persistent: bool) -> DataLoader[Any]:
        options = self._options
        with_workers: dict[str, Any] = {
            "prefetch_factor": options.prefetch,
            "persistent_workers": persistent,
            "worker_init_fn": start_worker,
            "in_order": options.in_order,
            "timeout": self._work.stall_timeout_s,
            "multiprocessing_context": method,
        }
        return DataLoader(
            TaskDataset(self._work) if self._stream is None else self._stream,
            batch_size=None,
            sampler=self._sampler if self._stream is None else None,
            collate_fn=_unchanged,
            num_workers=options.workers,
            pin_memory=options.pin_memory,
            **(with_workers if options.workers else {}),
        )

    @contextmanager
    def supply(self, epoch: int, tasks: Tasks, tally: Tally) -> Iterator[Supply]:
        self._sampler.orders = (Order(epoch, run) for run in group(tasks, self.batch_size))
        self._sampler.out.clear()
        try:
            self._start(worker_seeds(self._work, epoch, tasks.rank))
            yield Supply(self._work, partial(self._pieces, epoch, tasks))
        except (RuntimeError, OSError) as error:
            self._kill()
            self._explain(error)
            raise
        except GeneratorExit:
            if self._sent is None or self._stream is not None:
                self._kill()  # the workers would otherwise go on with an abandoned epoch
                self.close()
            raise  # spawned workers take longer to replace than to finish their few batches
        except BaseException:
            self._kill()
            raise

    def _start(self, seeds: torch.Generator) -> None:
        """Make the pass's iterator, with new workers unless the old ones are still up to date."""
        work, hidden, sent = self._work, main_hider(None), None
        method = start_method(self._options.start_method) if self._options.workers else None
        is_spawned = self._options.workers and (method or default_method()) != "fork"
        if is_spawned and work.by_value and (work.changeable or self._loader is None):
            sent = self._digest()
        options = self._options  # `_digest` may have taken the workers away
        persistent = options.persistent_workers is not False
        if options.persistent_workers == "auto" and work.changeable:
            # A new fork is cheap, and sees every change that the trainer has made. Spawned workers
            # stay until there is a change, except for an iterable's, which are seeded at start-up.
            persistent = sent is not None and self._stream is None
        else:
            sent = None
        with starting_a_dataloader():
            if self._loader is None or not persistent or sent != self._sent:
                self.close()
                self._loader, self._sent = self._build(method, persistent), sent
                if options.workers and method and options.start_method == "auto":
                    hidden = main_hider(work)
            self._loader.generator = seeds
            with hidden():
                self._iterator = notice_deaths(iter(self._loader), work.pulse)

    def _digest(self) -> bytes | None:
        """Return a digest of the source as a spawned worker would get it, if it can be pickled.

        If it cannot, a trainer's loading goes on without workers, and a measurement fails.
        """
        try:
            return hashlib.sha256(packed(self._work.source, self._work)).digest()
        except CannotStart as error:
            if _ONLY_WHILE_SPAWNING in error.reason:
                return None
            if not self._work.changeable or self._options.start_method != "auto":
                raise
            self._options = self._options.model_copy(update={"workers": 0})
            self._work = replace(self._work, stays_here=True)
            self.notes = [error.note("in this process, as with loader.workers=0")]
            return None

    def _pieces(self, epoch: int, tasks: Tasks, tally: Tally) -> Iterator[Piece]:
        delivered = 0
        in_this_process = self._stream is not None and not self._options.workers
        while True:
            # A stream has no ids to seed by. Its workers get their seeds from the DataLoader.
            place = (epoch, tasks.rank, delivered)
            with own_draws(self._work, *place) if in_this_process else nullcontext():
                if (outcome := next(self._iterator, None)) is None:
                    return
            piece = unpack(outcome, tally)
            delivered += piece.planned
            if self._stream is None:
                self._sampler.out.popleft()
            yield piece
            if self._stream is not None and (
                tasks.overdue() or (self._limited and delivered >= tasks.rows)
            ):
                tasks.cut_short(delivered)
                self.close()  # the workers would otherwise read on while no clock runs
                return

    def _explain(self, error: Exception) -> None:
        text = str(error).strip()
        if text.startswith("DataLoader timed out"):
            if not self._sampler.out:
                raise StallError.after(self._work.stall_timeout_s, "your dataset")
            first = where(self._work, self._sampler.out[0].tasks[0])
            raise StallError.after(
                self._work.stall_timeout_s, f"the batch that starts with {first}"
            )
        if text.startswith("DataLoader worker (pid"):
            raise DlexpError(f"A worker died: {error.__cause__ or text}")
        if lacking := shortage(error):
            raise lacking from None
        if isinstance(error, ConnectionError):  # a batch's memory is fetched from its worker
            raise DlexpError(f"A worker died: {error}")

    def _kill(self) -> None:
        """Kill the workers. The next pass, or `close`, collects what is left of them."""
        if os.getpid() == self._owner:
            self._loader = None
            kill_workers(self._iterator)

    def close(self) -> None:
        if os.getpid() == self._owner:  # a fork leaves its parent's workers alone
            iterator, self._loader, self._iterator = self._iterator, None, None
            end_dataloader(iterator)
