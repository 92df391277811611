"""A user's map-style dataset: whole batches from a pool of processes, or of threads if it may."""

import os
import signal
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from functools import partial
from itertools import islice

import torch

from dlexp.contracts import Batch, Feed, Piece, Task, Tasks, Work
from dlexp.errors import DlexpError, StallError
from dlexp.loaders.batcher import deliver
from dlexp.loaders.starting import main_hider, start_method
from dlexp.loaders.tasks import Outcome, group, run, seed_worker, unpack
from dlexp.loaders.workers import OUT_OF_SHARED_MEMORY, follow_the_trainer, shortage
from dlexp.openmp import one_core_each
from dlexp.tally import Tally

_work: Work


def _start_process(work: Work) -> None:
    global _work
    _work = work
    follow_the_trainer(work.scratch)
    torch.set_num_threads(1)


def _run_in_process(epoch: int, tasks: list[Task]) -> Outcome:
    seed_worker(_work, epoch, tasks)
    return run(_work, epoch, tasks)


class OpaqueFeed(Feed):
    arranges = True

    def __init__(self, work: Work, workers: int, batch_size: int, prefetch: int) -> None:
        assert work.hooks.opaque is not None
        work.hooks.opaque.refuse_iterable("pipeline")
        self._work = work
        self._workers = workers
        self._batch_size = batch_size
        self._in_flight = workers + prefetch
        self._threads = work.hooks.opaque.thread_safe
        self._pool: Executor | None = None
        self._owner = os.getpid()
        self.times_out = workers > 0
        self._hidden = main_hider(None)
        kind = "threads" if self._threads else "processes"
        self.details = {"workers": kind if workers else "none"}

    @property
    def has_worker_processes(self) -> bool:
        return isinstance(self._pool, ProcessPoolExecutor)

    def _submit(self, epoch: int, tasks: list[Task]) -> Future[Outcome]:
        if self._threads:
            self._pool = self._pool or ThreadPoolExecutor(self._workers, "dlexp", one_core_each())
            return self._pool.submit(run, self._work, epoch, tasks)
        if self._pool is None:
            context = torch.multiprocessing.get_context(method := start_method("auto"))
            self._hidden = main_hider(self._work if method else None)
            self._pool = ProcessPoolExecutor(self._workers, context, _start_process, (self._work,))
        with self._hidden():  # any submit may start a process
            return self._pool.submit(_run_in_process, epoch, tasks)

    def _pieces(self, epoch: int, runs: Iterator[list[Task]], tally: Tally) -> Iterator[Piece]:
        if not self._workers:
            yield from (unpack(run(self._work, epoch, tasks), tally) for tasks in runs)
            return
        futures = map(partial(self._submit, epoch), runs)
        in_flight = deque(islice(futures, self._in_flight))
        while in_flight:
            try:
                outcome = in_flight.popleft().result(self._work.stall_timeout_s)
                in_flight.extend(islice(futures, 1))
            except TimeoutError:
                raise StallError.after(self._work.stall_timeout_s, "your dataset") from None
            except BrokenExecutor as error:
                raise self._cause_of_death(error) from None
            except (RuntimeError, OSError) as error:  # from handing the batch over
                raise shortage(error) or error from None
            yield unpack(outcome, tally)

    def _cause_of_death(self, error: BrokenExecutor) -> DlexpError:
        processes = list(getattr(self._pool, "_processes", {}).values())
        for process in processes:
            process.join(1)
        # Writing to a page for which /dev/shm has no room is a bus error.
        if any(process.exitcode == -signal.SIGBUS for process in processes):
            return DlexpError(f"A worker died. {OUT_OF_SHARED_MEMORY}")
        return shortage(error) or DlexpError(f"A worker died: {error}")

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        pieces = self._pieces(epoch, group(tasks, self._batch_size), tally)
        try:
            yield from deliver(pieces, self._work, epoch, self._batch_size, tally, tasks)
        except BaseException:
            self.close()  # or the workers would go on with an epoch that nobody wants
            raise

    def close(self) -> None:
        if os.getpid() != self._owner:  # a fork leaves its parent's workers alone
            return
        pool, self._pool = self._pool, None
        if isinstance(pool, ProcessPoolExecutor):
            for process in list(pool._processes.values()):
                process.kill()
        if pool:
            pool.shutdown(wait=False, cancel_futures=True)
