"""Keep the pipeline's worker processes from pass to pass, with the user's code up to date."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from dlexp.contracts import Work
from dlexp.errors import DlexpError
from dlexp.loaders.shared import Borrower
from dlexp.loaders.starting import CannotStart, packed
from dlexp.loaders.worker_process import WorkerProcess, end_workers, forks, start_workers


class NewSource(NamedTuple):
    """A request that a worker loads from this pickled copy of the source from now on."""

    pickled: bytes


class EndEpoch(NamedTuple):
    """A request that a worker stops the epoch's threads, and reports what they have counted."""

    abandoned: bool = False
    """Whether the trainer left the epoch early. The worker may then fail its open requests."""


class WorkerPool:
    """Worker processes that each answer their requests in order.

    Each pass must run the user's code as it is when the pass starts. If a trainer can change that
    code, forked workers are therefore replaced for each pass, as a DataLoader's are. If all
    steps are compiled, only their settings can change, and the workers stay until they do. Spawned
    workers take seconds to start, so they stay and are sent the source again.
    """

    def __init__(
        self, serve: Callable[..., None], work: Work, arguments: list[tuple[Any, ...]], what: str
    ) -> None:
        """Store the arguments for `start_workers`. `what` names the workers in a `StallError`.

        No process starts yet. If the source cannot be sent to one, this raises `CannotStart`.
        """
        self._serve, self._work, self._arguments, self._what = serve, work, arguments, what
        self.workers: list[WorkerProcess] = []
        self._borrowers: dict[WorkerProcess, Borrower] = {}
        self._interrupted = False
        self._settings: bytes | None = None
        """The pickled source that the forked workers have, if it runs none of the user's code."""
        if not forks():
            packed(work.source, work)

    def prepare(self, when_idle: Callable[[], None] = lambda: None) -> None:
        """Get the workers ready for a pass, and call `when_idle` while none of them is at work."""
        self._interrupted = False
        try:
            self._drain()
            when_idle()
            if self._work.changeable:
                self._end_outdated_forks()
            if not self.workers:
                self.workers = start_workers(self._serve, self._work, self._arguments)
                self._borrowers = {worker: Borrower(worker.connection) for worker in self.workers}
            elif self._work.changeable and not self.workers[0].forked:
                self.ask_all(NewSource(packed(self._work.source, self._work)))
        except BaseException:
            self.close()
            raise

    def _end_outdated_forks(self) -> None:
        settings = None
        if self._work.source.own_code is False:
            with suppress(CannotStart):
                settings = packed(self._work.source, self._work)
        is_forked = bool(self.workers) and self.workers[0].forked
        if is_forked and (settings is None or settings != self._settings):
            self.close()
        self._settings = settings

    def _drain(self) -> None:
        """Drop the answers to a pass that was left early."""
        for worker in self.workers:
            while worker.unanswered:
                worker.wait(self._what)
                with suppress(DlexpError):
                    worker.receive(self._borrowers[worker].receive)

    def ask(self, worker: WorkerProcess, request: Any) -> None:
        """Send a request, and return without waiting for its answer."""
        worker.send(self._borrowers[worker].with_returns(request))

    def answer(self, worker: WorkerProcess) -> Any:
        """Return the answer to the worker's oldest open request, or raise its error."""
        worker.wait(self._what, given_up=lambda: self._interrupted)
        if self._interrupted:
            raise DlexpError("The epoch was ended.")
        return worker.receive(self._borrowers[worker].receive)

    def ask_all(self, request: Any) -> list[Any]:
        """Send a request to every worker, and return their answers."""
        workers = list(self.workers)
        for worker in workers:
            self.ask(worker, request)
        return [self.answer(worker) for worker in workers]

    def interrupt(self) -> None:
        """Make `answer` fail, in whichever thread it is waiting."""
        self._interrupted = True

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Wrap a prepared pass inside a generator, and stop the workers' work when it ends."""
        forked = self.workers[0].forked
        try:
            yield
        except GeneratorExit:
            if forked:
                self.close()
            else:
                self._abandon_epoch()
            raise
        except BaseException:
            self.close()
            raise
        if forked and self._work.changeable and self._settings is None:
            self.close()

    def _abandon_epoch(self) -> None:
        try:
            for worker in self.workers:
                self.ask(worker, EndEpoch(abandoned=True))
        except DlexpError:
            self.close()

    def close(self) -> None:
        """End the workers. The next `prepare` starts new ones."""
        end_workers(self.workers)
        self._borrowers = {}
