"""Run a command's jobs: each trial in a fresh process, each result on disk before MLflow."""

import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from dlexp import profiling
from dlexp.config.jobs import Command, Job
from dlexp.contracts import Tracking
from dlexp.demo.servers import Servers
from dlexp.errors import DlexpError, UsageError, describe
from dlexp.index import Index
from dlexp.results import ui
from dlexp.results.cautions import cautions, local_server_caution, remarks
from dlexp.results.console import Screen
from dlexp.results.environment import environment
from dlexp.results.schema import Data, Epoch, Result, Trial
from dlexp.results.statistics import summarise
from dlexp.results.tracking import Tracker, database_file
from dlexp.runner.process import ChildError, Supervisor
from dlexp.runner.trial import Ready, run_trial
from dlexp.secrets import redact
from dlexp.session.data import Site, Timings, locate, make_ready, open_origin, refuse_writing_into
from dlexp.session.signals import deferred_signals


def execute(command: Command, screen: Screen) -> list[Result]:
    """A job's failure is in its result. Only bad usage and interrupts raise."""
    with open_session(command, screen) as session:
        if command.sweep:
            screen.say(f"Sweep of {len(command.jobs)} job(s)", "bold")
        try:
            return session.run(command.jobs)
        finally:
            if command.sweep:
                screen.sweep_done(session.results, str(command.folder))
            elif session.results:
                screen.run_done(session.results[0])


@contextmanager
def open_session(command: Command, screen: Screen) -> Iterator["Session"]:
    """Its jobs share listings, local servers and MLflow clients."""
    _check_places(command)
    with (
        deferred_signals() as check,
        tempfile.TemporaryDirectory(prefix="dlexp-") as scratch,
        Servers(screen.say, check) as servers,
    ):
        session = Session(command, screen, check, Path(scratch), servers)
        try:
            yield session
        finally:
            for line in dict.fromkeys(session.ui_commands):
                screen.say(f"Open the MLflow UI with: {line}")


def _check_places(command: Command) -> None:
    for job in command.jobs:
        store = None
        with suppress(UsageError):  # that fails the job, and only the job
            store = open_origin(job.experiment)
        if store is not None:
            settings = job.experiment.tracking
            database = database_file(settings.uri) if settings.enabled else None
            refuse_writing_into(store, command.folder, job.folder, database)


@dataclass(frozen=True)
class Listing:
    index: Index
    timings: Timings


class Session:
    def __init__(
        self,
        command: Command,
        screen: Screen,
        check: Callable[[], None],
        scratch: Path,
        servers: Servers,
    ) -> None:
        self._command = command
        self._servers = servers
        self._jobs: list[Job] = []
        self._screen = screen
        self._check_interrupt = check
        self._scratch = scratch
        self._listings: dict[tuple[object, ...], Listing] = {}
        self._begun: dict[int, Result] = {}
        self._trackers: dict[Tracking, Tracker] = {}
        self._finished: dict[int, Result] = {}
        self.ui_commands: list[str] = []

    @property
    def results(self) -> list[Result]:
        return [self._finished[number] for number in sorted(self._finished)]

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        """Repeats take turns across jobs, so that a slow minute of the machine hits all alike."""
        first = len(self._jobs)
        self._jobs += jobs
        self._command.save_config(self._jobs)
        try:
            for repeat in range(max(job.experiment.repeats for job in jobs)):
                for number, job in enumerate(jobs, first):
                    if number not in self._finished:
                        self._check_interrupt()
                        count = f"[{number + 1}/{len(self._jobs)}] " if len(jobs) > 1 else ""
                        self._take_turn(number, job, repeat, count)
        except KeyboardInterrupt as interrupt:
            for number in sorted(self._begun.keys() - self._finished.keys()):
                self._finish(number, interrupt)
            raise
        return self.results[first:]

    def _take_turn(self, number: int, job: Job, repeat: int, count: str) -> None:
        repeats = job.experiment.repeats
        turn = f" (repeat {repeat + 1} of {repeats})" if repeats > 1 else ""
        self._screen.say(f"{count}Running {job.name}{turn}")
        if number not in self._begun:
            job.save_config()
            self._begun[number] = _blank_result(job)
        try:
            if job.refusal:
                raise UsageError(job.refusal)
            with self._screen.working():
                self._trial(job, self._begun[number], repeat)
        except Exception as error:
            self._finish(number, error)
        else:
            if repeat + 1 == repeats:
                self._finish(number, None)

    def _supervisor(self, job: Job) -> Supervisor:
        timeout = job.experiment.stall_timeout_s
        return Supervisor(
            self._screen.progress, self._check_interrupt, stall_timeout_s=timeout, env=job.env
        )

    def _tracker(self, job: Job) -> Tracker | None:
        settings = job.experiment.tracking
        if settings.enabled and settings not in self._trackers:
            self._trackers[settings] = Tracker(settings.uri, settings.experiment)
        return self._trackers.get(settings)

    def _listing(self, job: Job, site: Site) -> Listing:
        dataset, storage = job.experiment.dataset, job.experiment.storage
        place = (type(storage), storage.listing_options(), site.store.where())
        key = (*place, type(dataset), dataset.index_options())
        if key not in self._listings:
            folder = Path(tempfile.mkdtemp(dir=self._scratch), "index")
            timings = self._supervisor(job).call(make_ready, dataset, site, folder)
            self._listings[key] = Listing(Index.load(folder), timings)
        return self._listings[key]

    def _trial(self, job: Job, result: Result, repeat: int) -> None:
        dataset = job.experiment.dataset
        site = locate(job.experiment, self._servers)
        if site.server:
            result.environment.local_server = site.server
            result.warnings = [local_server_caution(site.server)]
        store, listing = site.store, self._listing(job, site)
        synthetic = dataset.path is None and dataset.synthetic is not None
        result.data = Data(location=store.where(), synthetic=synthetic, **listing.timings._asdict())
        notes = [*job.notes, *listing.index.notes]
        if synthetic:
            notes.append("The data is synthetic. Set dataset.path to measure your own.")
        result.notes = notes

        tracker, elsewhere = self._tracker(job), False

        def receive(message: Ready | Epoch) -> None:
            nonlocal elsewhere
            if isinstance(message, Ready):
                elsewhere = message.elsewhere
                result.ran = message.ran
                result.trials.append(Trial(repeat=repeat, startup_s=time.perf_counter() - start))
                if tracker:
                    tracker.settle()  # the trial waits for us before it starts a clock
                if dataset.limit and message.samples < dataset.limit:
                    result.notes.append(
                        f"dataset.limit is over the {message.samples} samples there are."
                    )
            else:
                result.epochs.append(message)
                self._screen.epoch_done(message)

        supervisor = self._supervisor(job)
        supervisor.receive = receive
        start = time.perf_counter()
        sampled = supervisor.call(run_trial, job.experiment, store, listing.index, repeat)
        result.trials[-1].peak_memory_bytes = None if elsewhere else supervisor.peak_memory_bytes
        if job.experiment.profile:  # of the last repeat
            result.profile = profiling.write(sampled.stacks, job.folder, job.name).name

    def _finish(self, number: int, error: BaseException | None) -> None:
        job, result = self._jobs[number], self._begun[number]
        if error is None:
            result.status = "ok"
            result.summary = summarise(result.epochs, result.trials)
            result.warnings += cautions(result)
            result.notes += remarks(result)
        else:
            _record_failure(result, error)
        result = self._finished[number] = Result.model_validate(redact(result.model_dump()))
        result.save()
        self.track(job, lambda tracker: tracker.log(result), result.folder)

    def track(self, job: Job, log: Callable[[Tracker], None], folder: str) -> None:
        settings = job.experiment.tracking
        if tracker := self._tracker(job):
            try:
                log(tracker)
                self.ui_commands.append(ui.command(settings))
            except Exception as failure:
                self._screen.warn(
                    f"Could not log to MLflow at {settings.uri}: {describe(failure)[:300]}\n"
                    f"The result is in {folder}."
                )


def _blank_result(job: Job) -> Result:
    return Result(
        status="failed",
        name=job.name,
        folder=str(job.folder),
        started=datetime.now(UTC).isoformat(),
        overrides=job.overrides,
        options=job.options,
        config=job.config,
        environment=environment(),
    )


def _record_failure(result: Result, error: BaseException) -> None:
    """The summary stays empty: figures of a run that failed must not be ranked or quoted."""
    if isinstance(error, KeyboardInterrupt):
        result.error, result.error_kind = str(error) or "Interrupted.", "interrupted"
        return
    result.error = describe(error)
    result.error_kind = "usage" if isinstance(error, UsageError) else "run"
    if isinstance(error, ChildError) or not isinstance(error, DlexpError):
        trace = getattr(error, "traceback", None) or "".join(traceback.format_exception(error))
        Path(result.folder, "traceback.txt").write_text(redact(trace), errors="backslashreplace")
        result.error += " (see traceback.txt beside the result)"
