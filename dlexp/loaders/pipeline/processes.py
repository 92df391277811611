"""The pipeline in several processes, which take batches in turn. Batches are not copied."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import cycle, islice
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import torch

from dlexp.contracts import Batch, Feed, Piece, Task, Tasks, Work
from dlexp.errors import DlexpError, StallError, describe
from dlexp.loaders.batcher import deliver
from dlexp.loaders.pipeline.chunk import Chunk
from dlexp.loaders.pipeline.feed import PipelineFeed
from dlexp.loaders.pipeline.schedulers import Scheduler
from dlexp.loaders.pipeline.shared import Borrower, Lender
from dlexp.loaders.starting import main_hider, start_method
from dlexp.loaders.tasks import group, portable, seed_worker
from dlexp.loaders.workers import follow_the_trainer
from dlexp.seeding import own_globals
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.pipeline import Pipeline

_PATIENCE_S = 1.5  # past the timeout, at which a process itself names what stalled


def _serve(connection: Connection, options: "Pipeline", work: Work) -> None:
    """Be a worker process: run the pipeline's threads on the runs of tasks that arrive.

    The main thread receives a run, or None at the end of an epoch, and submits it. A second thread
    waits for each chunk in turn and sends the answer, so that receiving never waits for decoding.
    """
    follow_the_trainer(work.scratch)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    if options.workers == 1:
        own_globals()
    lender = Lender(connection)
    feed = PipelineFeed(options, replace(work, allocate=lender.allocate), spare=1 << 20)
    due: SimpleQueue[tuple[Scheduler, Chunk | None]] = SimpleQueue()

    def answer(scheduler: Scheduler, chunk: Chunk | None) -> Any:
        if chunk is None:
            scheduler.stop(tally := Tally())
            return tally
        scheduler.wait(chunk)
        return chunk.piece()

    def answer_all() -> None:
        while True:
            try:
                lender.send(answer(*due.get()))
            except BaseException as error:
                failure = error if isinstance(error, DlexpError) else DlexpError(describe(error))
                lender.send(portable(failure))

    threading.Thread(target=answer_all, daemon=True).start()
    scheduler = None
    while True:
        try:
            epoch, run, unused = connection.recv()
        except (EOFError, ConnectionError):  # the trainer is gone
            return
        lender.take_back(unused)
        if scheduler is None:
            scheduler = feed.scheduler(epoch)
            if run:
                seed_worker(work, epoch, run)
        if run:
            scheduler.submit(chunk := feed.chunk(run))
        due.put((scheduler, chunk if run else None))
        scheduler = scheduler if run else None


class _Worker:
    def __init__(self, options: "Pipeline", work: Work) -> None:
        context: Any = multiprocessing.get_context(method := start_method("auto") or None)
        self._connection, theirs = context.Pipe()
        self._borrower, self._timeout_s = Borrower(self._connection), work.stall_timeout_s
        arguments = (theirs, options, work)
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        with main_hider(work if method else None)(), theirs:
            self.process.start()

    def ask(self, epoch: int, run: list[Task] | None) -> "_Worker":
        try:
            self._connection.send((epoch, run, self._borrower.unused()))
        except OSError:
            raise self._died() from None
        return self

    def answer(self) -> Any:
        try:
            if not self._connection.poll(self._timeout_s + _PATIENCE_S):
                raise StallError.after(self._timeout_s, "a process of the loader")
            value = self._borrower.receive()
        except (EOFError, OSError):
            raise self._died() from None
        if isinstance(value, DlexpError):
            raise value
        return value

    def _died(self) -> DlexpError:
        self.process.join(2)
        return DlexpError(f"A worker died, with exit code {self.process.exitcode}.")

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self._connection.close()


class ProcessFeed(Feed):
    arranges = True

    def __init__(self, options: "Pipeline", work: Work, count: int = 0) -> None:
        count = count or int(options.processes)
        self._options, self._work, self._count = options, work, count
        self._workers: list[_Worker] = []
        self._owner = os.getpid()
        self.details = {"processes": str(count)}

    @property
    def has_worker_processes(self) -> bool:
        return bool(self._workers)

    def _start(self) -> None:
        """`workers` and `readers` are those of all processes together."""
        options, count = self._options, self._count
        for n in range(count):
            own = {
                "workers": (options.workers + n) // count,
                "readers": -(-options.readers // count),
                "max_readers": options.max_readers and -(-options.max_readers // count),
            }
            self._workers.append(_Worker(options.model_copy(update=own), self._work))

    def _pieces(self, epoch: int, tasks: Tasks, tally: Tally) -> Iterator[Piece]:
        runs = group(tasks, self._options.batch_size)
        asked = (
            worker.ask(epoch, run) for worker, run in zip(cycle(self._workers), runs, strict=False)
        )
        threads = -(-self._options.workers // len(self._workers))
        each = max(self._options.prefetch, -(-threads // self._options.batch_size))
        in_flight = deque(islice(asked, each * len(self._workers)))
        while in_flight:
            pieces = [in_flight.popleft().answer()]
            in_flight.extend(islice(asked, 1))
            yield pieces.pop()
        for worker in [worker.ask(epoch, None) for worker in self._workers]:
            tally.add(worker.answer())

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        try:
            if not self._workers:
                self._start()
            pieces = self._pieces(epoch, tasks, tally)
            yield from deliver(pieces, self._work, epoch, self._options.batch_size, tally, tasks)
        except BaseException:
            self.close()  # or they would go on with an epoch that nobody wants
            raise

    def close(self) -> None:
        while self._workers and os.getpid() == self._owner:  # a fork leaves its parent's alone
            self._workers.pop().end()
