"""Run the pipeline in worker processes, which take batches in turn. Batches are not copied."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import cycle
from typing import TYPE_CHECKING

from dlexp.contracts import Batch, Feed, Piece, Task, Tasks, Work, group
from dlexp.errors import DlexpError
from dlexp.loaders.batcher import deliver
from dlexp.loaders.pipeline import serving
from dlexp.loaders.pipeline.assembler import assembled
from dlexp.loaders.pipeline.cache import DecodedCache
from dlexp.loaders.pipeline.cache_entries import SharedEntries
from dlexp.loaders.pipeline.feed import PipelineFeed
from dlexp.loaders.pipeline.read_ahead import ReadAhead
from dlexp.loaders.shared import Borrower
from dlexp.loaders.worker_process import (
    CannotStart,
    WorkerProcess,
    end_workers,
    forks,
    packed,
    start_workers,
)
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.pipeline import Pipeline

_WHAT = "a process of the loader"


class ProcessFeed(Feed):
    """Each pass runs the user's code as it is when the pass starts.

    Forked workers are therefore replaced for each pass, if a trainer can change that code. Spawned
    workers take seconds to start, so they stay, and are sent the source again.
    """

    arranges = True

    def __init__(self, options: "Pipeline", work: Work, count: int) -> None:
        self._options, self._work, self._count = options, work, count
        self._workers: list[WorkerProcess] = []
        self._borrowers: dict[WorkerProcess, Borrower] = {}
        self._interrupted = False
        self._on_threads: PipelineFeed | None = None
        """What runs instead, if the work cannot go to a process."""
        self._cache: DecodedCache | None = None
        self.details = {"processes": str(count)}
        if options.threads(work) < options.workers:
            self.details |= {"threads": str(options.threads(work))}
        if options.decoded_cache == "memory":
            ids = int(work.source.blocks().stops.max())
            entries = SharedEntries(options.decoded_cache_mb * 1e6, ids)
            self._cache = DecodedCache(work.source, entries)
            self.details |= self._cache.details
        try:
            if not forks():
                packed(work.source, work)  # so that a result says what really runs
        except CannotStart as reason:
            self._fall_back(reason)

    @property
    def has_worker_processes(self) -> bool:
        return bool(self._workers)

    def _fall_back(self, reason: CannotStart) -> None:
        if self._options.processes != "auto":
            raise DlexpError(
                f"Decoding cannot go to a process: {reason}. Set loader.processes=auto."
            ) from None
        self._on_threads, self._cache = PipelineFeed(self._options, self._work), None
        self.details = {**self._on_threads.details, "processes": f"none: {reason}"}
        self.times_out = self._on_threads.times_out
        self._work.say(
            "Decoding runs on threads of this process, where it may slow your step. It cannot go "
            f"to a process: {reason}."
        )

    def _start(self) -> None:
        """`workers` and `readers` are those of all processes together."""
        options, count = self._options, self._count
        threads = max(options.threads(self._work), count)
        entries = self._cache.entries if self._cache else None
        arguments = []
        for number in range(count):
            share = {
                "workers": (threads + number) // count,
                "readers": -(-options.readers // count),
                "max_readers": options.max_readers and -(-options.max_readers // count),
            }
            arguments.append((options.model_copy(update=share), entries))
        self._workers = start_workers(serving.serve, self._work, arguments)
        self._borrowers = {worker: Borrower(worker.connection) for worker in self._workers}

    def _prepare(self) -> None:
        """Get the workers ready for a pass: idle, and with the user's code as it is now."""
        self._interrupted = False
        for worker in self._workers:
            while worker.unanswered:  # of a pass that was left early
                worker.wait(_WHAT)
                with suppress(DlexpError):
                    worker.receive(self._borrowers[worker].receive)
        if self._cache:
            self._cache.drop_if_outdated()
        if not self._workers:
            self._start()
        elif self._work.changeable:
            request = serving.NewSource(packed(self._work.source, self._work))
            for worker in self._workers:
                self._ask(worker, request)
            for worker in self._workers:
                self._answer(worker)

    def _ask(self, worker: WorkerProcess, request: serving.Request) -> None:
        worker.send((request, self._borrowers[worker].unused()))

    def _answer(self, worker: WorkerProcess) -> serving.Answer:
        worker.wait(_WHAT, given_up=lambda: self._interrupted)
        if self._interrupted:
            raise DlexpError("The epoch was ended.")
        answer: serving.Answer = worker.receive(self._borrowers[worker].receive)
        return answer

    def _shares(self, run: list[Task]) -> list[list[Task]]:
        """Without prefetching only one batch is in the works, so all processes share it."""
        size = len(run) if self._options.prefetch else -(-len(run) // self._count)
        return [run[start : start + size] for start in range(0, len(run), size)]

    def _pieces(self, epoch: int, tasks: Tasks, tally: Tally) -> Iterator[Piece]:
        options, workers = self._options, list(self._workers)
        runs, turns = group(tasks, options.batch_size), cycle(workers)
        in_all = options.model_copy(update={"prefetch": options.prefetch * self._count})
        limit, largest_read = ReadAhead(self._work, in_all), 0
        in_flight: deque[list[WorkerProcess]] = deque()

        def admit() -> bool:
            if (run := next(runs, None)) is None:
                return False
            limit.add(run, options.readers)
            in_flight.append([])
            for share, worker in zip(self._shares(run), turns, strict=False):
                self._ask(worker, serving.Decode(epoch, share))
                in_flight[-1].append(worker)
            return True

        while in_flight or admit():
            while limit.has_room(largest_read) and admit():
                pass
            pieces: deque[Piece] = deque()
            for worker in in_flight.popleft():
                piece, remarks, largest_read = self._answer(worker)
                assert piece is not None
                tally.add(remarks)
                pieces.append(piece)
                del piece  # a batch must be free for reuse as soon as its consumer drops it
            limit.remove_oldest()
            while limit.has_room(largest_read) and admit():
                pass
            while pieces:
                yield pieces.popleft()
        for worker in workers:
            self._ask(worker, serving.EndEpoch())
        for worker in workers:
            tally.add(self._answer(worker).tally)

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        try:
            if not self._on_threads:
                self._prepare()
        except CannotStart as reason:
            self._end_workers()
            self._fall_back(reason)
        except BaseException:
            self._end_workers()
            raise
        if self._on_threads:
            yield from self._on_threads.batches(epoch, tasks, tally)
            return
        forked = self._workers[0].forked
        try:
            yield from self._delivered(epoch, tasks, tally)
        except GeneratorExit:
            if forked:
                self._end_workers()  # or they would go on with an epoch that nobody wants
            else:
                self._abandon_epoch()
            raise
        except BaseException:
            self._end_workers()
            raise
        if forked and self._work.changeable:
            self._end_workers()

    def _delivered(self, epoch: int, tasks: Tasks, tally: Tally) -> Iterator[Batch]:
        work, options = self._work, self._options

        def cut(pieces: Iterator[Piece], tally: Tally) -> Iterator[Batch]:
            return deliver(pieces, work, epoch, options.batch_size, tally, tasks)

        def interrupt() -> None:
            self._interrupted = True

        cutting = work.window or (work.grouped and not work.source.divisible)
        # Cutting such records may run the user's collate_fn, which a thread would run mid-step.
        collates = work.own_code and work.source.streams
        if not (cutting and options.prefetch) or collates:
            return cut(self._pieces(epoch, tasks, tally), tally)
        own = Tally()
        pieces = self._pieces(epoch, tasks, own)
        return assembled(pieces, cut, work, options.prefetch, interrupt, tally, epoch, own)

    def _abandon_epoch(self) -> None:
        try:
            for worker in self._workers:
                self._ask(worker, serving.EndEpoch(abandoned=True))
        except DlexpError:
            self._end_workers()

    def _end_workers(self) -> None:
        end_workers(self._workers)
        self._borrowers = {}

    def close(self) -> None:
        self._end_workers()
        self._cache = None
        if self._on_threads:
            self._on_threads.close()
