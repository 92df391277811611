"""Load a user's map-style Dataset in whole batches: in processes, or in threads if it allows."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from dlexp.contracts import Piece, Task, Tasks, Work, group
from dlexp.errors import StallError
from dlexp.loaders.batcher import PieceFeed, Supply
from dlexp.loaders.pipeline.pool import EndEpoch, NewSource, WorkerPool
from dlexp.loaders.pipeline.threads import JOIN_S, WorkerThreads
from dlexp.loaders.shared import Lender
from dlexp.loaders.starting import CannotStart
from dlexp.loaders.tasks import Outcome, run, unpack
from dlexp.loaders.worker_info import roles
from dlexp.loaders.worker_process import WorkerProcess, as_answer, flush_output
from dlexp.runtime.lookahead import take
from dlexp.runtime.openmp import one_core_each
from dlexp.seeding import own_globals
from dlexp.tally import Tally

_WHAT = "your dataset"


def _serve(connection: Connection, work: Work) -> None:
    """Run a worker process. The Dataset runs in its main thread, as it does in a DataLoader."""
    own_globals()
    lender = Lender(connection)
    answers: SimpleQueue[Outcome | None] = SimpleQueue()

    def send_all() -> None:  # in a thread, so that the next batch need not wait for the trainer
        while True:
            try:
                lender.send(answers.get())
            except Exception as error:
                lender.send(as_answer(error))

    threading.Thread(target=send_all, daemon=True).start()
    while True:
        request, answer = lender.receive(), None
        try:
            if isinstance(request, NewSource):
                work = work.with_source(pickle.loads(request.pickled))
            elif not isinstance(request, EndEpoch):
                epoch, tasks, role = request
                role.assume(work.source.dataset)
                answer = run(work, epoch, tasks)
        except Exception as error:
            answer = as_answer(error)
        flush_output()
        answers.put(answer)
        del answer


class OpaqueFeed(PieceFeed):
    """The feed for a user's Dataset. Each worker makes whole batches, or the caller if there is
    none."""

    def __init__(self, work: Work, workers: int, batch_size: int, prefetch: int) -> None:
        assert work.source.opaque is not None
        work.source.opaque.refuse_iterable("pipeline")
        self._work = work
        self._count = workers
        self.batch_size = batch_size
        self._prefetch = prefetch
        self._pool: WorkerPool | None = None
        self.times_out = workers > 0
        kind = "threads" if work.source.opaque.thread_safe else "processes"
        self.details = {"workers": kind if workers else "none"}
        try:
            if workers and kind == "processes":
                self._pool = WorkerPool(_serve, work, [()] * workers, _WHAT)
        except CannotStart as error:
            self._fall_back(error)

    def _fall_back(self, error: CannotStart) -> None:
        """Load without workers, since the Dataset may not be safe on threads."""
        self._pool, self._count, self.times_out = None, 0, False
        self.details = {"workers": "none", "processes": f"none: {error.reason}"}
        self.notes = [error.note("in this process, as with loader.workers=0")]

    def _prepare(self) -> None:
        """Get the worker processes ready for a pass, or fall back to loading without them."""
        try:
            if self._pool:
                self._pool.prepare()
        except CannotStart as error:
            if not self._work.changeable:  # a measurement has already recorded `details`
                raise
            self._fall_back(error)

    def _pieces(
        self, epoch: int, rank: int, runs: Iterator[list[Task]], tally: Tally
    ) -> Iterator[Piece]:
        if self._pool:
            outcomes = self._from_processes(self._pool, epoch, rank, runs)
        elif self._count:
            outcomes = self._from_threads(epoch, runs)
        else:
            outcomes = (run(self._work, epoch, tasks) for tasks in runs)
        with closing(outcomes):
            yield from map(partial(unpack, total=tally), outcomes)

    def _from_processes(
        self, pool: WorkerPool, epoch: int, rank: int, runs: Iterator[list[Task]]
    ) -> Generator[Outcome, None, None]:
        role_of = dict(zip(pool.workers, roles(self._work, epoch, rank, self._count), strict=True))

        def ask(worker: WorkerProcess, tasks: list[Task]) -> WorkerProcess:
            pool.ask(worker, (epoch, tasks, role_of[worker]))
            return worker

        asked = map(ask, cycle(list(pool.workers)), runs)
        in_flight = deque(islice(asked, self._count * max(self._prefetch, 1)))
        while in_flight:
            outcomes = [pool.answer(in_flight.popleft())]
            in_flight.extend(islice(asked, 1))
            yield outcomes.pop()  # popped, so that only the consumer refers to the batch

    def _from_threads(
        self, epoch: int, runs: Iterator[list[Task]]
    ) -> Generator[Outcome, None, None]:
        work, threads = self._work, WorkerThreads("dataset", self._count, False, one_core_each())

        def load(tasks: list[Task], result: SimpleQueue[Any], _: Tally) -> None:
            try:
                result.put(run(work, epoch, tasks))
            except BaseException as error:
                result.put(as_answer(error))

        def ask(tasks: list[Task]) -> SimpleQueue[Outcome]:
            result: SimpleQueue[Outcome] = SimpleQueue()
            threads.put(partial(load, tasks, result))
            threads.grow()
            return result

        try:
            asked = map(ask, runs)
            in_flight = deque(islice(asked, self._count + self._prefetch))
            while in_flight:
                outcomes = [take(in_flight.popleft(), work.stall_timeout_s)]
                in_flight.extend(islice(asked, 1))
                yield outcomes.pop()
        except Empty:
            raise StallError.after(work.stall_timeout_s, _WHAT) from None
        finally:
            threads.stop()
            threads.join(time.monotonic() + JOIN_S, Tally())

    @contextmanager
    def supply(self, epoch: int, tasks: Tasks, tally: Tally) -> Iterator[Supply]:
        self._prepare()
        pieces: Any = self._pieces(epoch, tasks.rank, group(tasks, self.batch_size), tally)
        with self._pool.one_pass() if self._pool else nullcontext(), closing(pieces):
            yield Supply(self._work, lambda tally: pieces)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
