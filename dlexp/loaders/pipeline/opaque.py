"""Load a user's map-style dataset: whole batches from processes, or from threads if it may."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

import torch.multiprocessing  # noqa: F401  # it makes a connection send tensors in shared memory

from dlexp.contracts import Batch, Feed, Piece, Task, Tasks, Work, group
from dlexp.errors import DlexpError, StallError
from dlexp.loaders.batcher import deliver
from dlexp.loaders.pipeline.threads import JOIN_S, WorkerThreads
from dlexp.loaders.tasks import Outcome, run, unpack
from dlexp.loaders.worker_process import (
    CannotStart,
    WorkerProcess,
    as_answer,
    end_workers,
    flush_output,
    packed,
    start_workers,
)
from dlexp.runtime.lookahead import take
from dlexp.runtime.openmp import one_core_each
from dlexp.seeding import own_globals
from dlexp.tally import Tally

_WHAT = "your dataset"


def _serve(connection: Connection, work: Work) -> None:
    """Be a worker process. A request is an epoch with its tasks, or the pickle of a new source."""
    own_globals()
    answers: SimpleQueue[Outcome | None] = SimpleQueue()

    def send_all() -> None:  # in a thread, so that the next batch need not wait for the trainer
        while True:
            try:
                connection.send(answers.get())
            except Exception as error:
                connection.send(as_answer(error))

    threading.Thread(target=send_all, daemon=True).start()
    while True:
        request = connection.recv()
        try:
            if isinstance(request, bytes):
                work, answer = work.with_source(pickle.loads(request)), None
            else:
                answer = run(work, *request)
        except Exception as error:
            answer = as_answer(error)
        flush_output()
        answers.put(answer)
        del answer


class OpaqueFeed(Feed):
    """Workers follow the trainer's changes to the dataset as those of `ProcessFeed` do."""

    arranges = True

    def __init__(self, work: Work, workers: int, batch_size: int, prefetch: int) -> None:
        assert work.source.opaque is not None
        work.source.opaque.refuse_iterable("pipeline")
        self._work = work
        self._count = workers
        self._batch_size = batch_size
        self._prefetch = prefetch
        self._threads = work.source.opaque.thread_safe
        self._workers: list[WorkerProcess] = []
        self.times_out = workers > 0
        kind = "threads" if self._threads else "processes"
        self.details = {"workers": kind if workers else "none"}

    @property
    def has_worker_processes(self) -> bool:
        return bool(self._workers)

    def _pieces(self, epoch: int, runs: Iterator[list[Task]], tally: Tally) -> Iterator[Piece]:
        if self._count and not self._threads:
            self._prepare_processes()
        if not self._count:
            outcomes = (run(self._work, epoch, tasks) for tasks in runs)
        elif self._threads:
            outcomes = self._from_threads(epoch, runs)
        else:
            outcomes = self._from_processes(epoch, runs)
        with closing(outcomes):
            yield from map(partial(unpack, total=tally), outcomes)

    def _prepare_processes(self) -> None:
        try:
            for worker in self._workers:
                while worker.unanswered:  # of a pass that was left early
                    worker.wait(_WHAT)
                    with suppress(DlexpError):
                        worker.receive()
            if not self._workers:
                self._workers = start_workers(_serve, self._work, [()] * self._count)
            elif self._work.changeable:
                source = packed(self._work.source, self._work)
                for worker in self._workers:
                    worker.send(source)
                for worker in self._workers:
                    worker.wait(_WHAT)
                    worker.receive()
        except CannotStart as reason:
            self.close()
            self._count, self.times_out = 0, False
            self._work.say(
                "Your dataset is loaded in this process, between the steps. It cannot go to "
                f"another: {reason}."
            )

    def _from_processes(
        self, epoch: int, runs: Iterator[list[Task]]
    ) -> Generator[Outcome, None, None]:
        def ask(worker: WorkerProcess, tasks: list[Task]) -> WorkerProcess:
            worker.send((epoch, tasks))
            return worker

        asked = map(ask, cycle(self._workers), runs)
        in_flight = deque(islice(asked, self._count * max(self._prefetch, 1)))
        while in_flight:
            in_flight[0].wait(_WHAT)
            outcomes = [in_flight.popleft().receive()]
            in_flight.extend(islice(asked, 1))
            yield outcomes.pop()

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

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        pieces: Any = self._pieces(epoch, group(tasks, self._batch_size), tally)
        try:
            with closing(pieces):
                yield from deliver(pieces, self._work, epoch, self._batch_size, tally, tasks)
        except GeneratorExit:
            if self._forked:  # a spawned worker takes longer to replace than to finish its batches
                self.close()
            raise
        except BaseException:
            self.close()
            raise
        if self._forked and self._work.changeable:
            self.close()

    @property
    def _forked(self) -> bool:
        return any(worker.forked for worker in self._workers)

    def close(self) -> None:
        end_workers(self._workers)
