"""Run short trials of a command with more overrides, each on data that no earlier one has read."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from dlexp.config.command import Command, Job
from dlexp.config.compose import Composer, suggest
from dlexp.config.jobs import variant
from dlexp.errors import DlexpError, UsageError
from dlexp.results.schema import Result
from dlexp.results.statistics import steady
from dlexp.session.leader import Session

_MOST_EPOCHS = 16
_HEADROOM = 8  # a trial may be this much faster than the start before it needs another epoch


def rate(result: Result) -> float:
    """Return the samples a second once the dataset is set up, or 0 if the job failed."""
    used = steady(result.epochs)
    if not (setup := sum(epoch.setup_s or 0 for epoch in used)) or result.status != "ok":
        return result.summary.samples_per_s or 0
    return sum(epoch.samples for epoch in used) / (sum(epoch.seconds for epoch in used) - setup)


def ran_out_of_rows(trial: Result) -> bool:
    """Return whether the trial's rows ended before its time, so that it needed further epochs."""
    return len(trial.epochs) > 2


def only_job(command: Command, verb: str) -> Job:
    if command.sweep:
        raise UsageError(f"`dlexp {verb}` takes one config, and this is a sweep.")
    return command.jobs[0]


def check_loaders(command: Command, key: str, names: Sequence[str]) -> None:
    """Refuse a name that is no option of the group. It would otherwise never be tried."""
    known = Composer(command.config_dir, command.config_name).options("loader")
    for name in names:
        if name not in known:
            raise UsageError(f"{key} names {name}, which is no loader. {suggest(name, known)}")


def succeeded(result: Result) -> Result:
    if result.status != "ok":
        raise (UsageError if result.error_kind == "usage" else DlexpError)(result.error)
    return result


@dataclass
class Trials:
    session: Session
    command: Command
    seconds: float
    began: float = field(default_factory=time.monotonic)
    read_rows: int = 0
    """How many rows one rank has read in all trials so far."""
    evicting: bool = False
    _rate: float = 0
    _expected_rate: float = 0
    _durations: list[float] = field(default_factory=list)

    @property
    def usual_s(self) -> float:
        """What a trial takes, start-up included. The first also imports torch."""
        return fmean(self._durations[1:] or self._durations)

    def pilot(self) -> None:
        """Find the pace, and the state of the page cache, which all trials must then find too."""
        self.session.prepare(self.command.jobs[0])
        self.began = time.monotonic()  # generating and listing count toward no budget
        pilot = succeeded(self.run(seconds=self.seconds / 3))
        self._rate = rate(pilot) / len(pilot.epochs[0].ranks)
        self.evicting = (
            pilot.epochs[0].cache == "cold" and self.command.jobs[0].config["cache"] == "keep"
        )

    def expect(self, samples_per_s: float) -> bool:
        """Give later trials enough rows for one rank at this rate. Return whether that adds any."""
        before = max(self._expected_rate, self._rate * _HEADROOM)
        self._expected_rate = 2 * samples_per_s
        return self._expected_rate > before

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self.began

    def job(self, words: Sequence[str]) -> Job | None:
        """Return the job with these overrides, or None if they do not go with the user's."""
        try:
            return variant(self.command, words, self.command.folder)
        except UsageError:
            return None

    def refusal(self, words: Sequence[str]) -> str:
        """Return why the overrides do not go with the user's, or nothing if they do."""
        try:
            variant(self.command, words, self.command.folder)
        except UsageError as error:
            return str(error)
        return ""

    def run(
        self,
        words: Sequence[str] = (),
        stage: str = "whole",
        seconds: float | None = None,
        **probe_keys: float,
    ) -> Result:
        """Run one trial, and return its result even if it failed.

        Args:
            words: Overrides to add to the command's.
            stage: What to time, as `Probe.stage` names it.
            seconds: How long it runs, if not for the usual time.
            probe_keys: Further keys of the `Probe`, such as `readers=8`.
        """
        seconds, start = seconds or self.seconds, time.monotonic()
        folder = self.command.folder / "trials" / str(len(self.session.results))
        job = variant(self.command, words, folder)
        loader = job.experiment.loader
        wave = loader.batch_size * max(loader.workers, 1)
        # A setting that is much faster would feel the page faults of its first batches.
        buffers = min(4 * loader.batch_size, 2 * self._rate * seconds) if words else 0
        probe = {
            "stage": stage,
            "first": self.read_rows,
            "rows": max(round(max(self._rate * _HEADROOM, self._expected_rate) * seconds), 8 * wave)
            if self._rate
            else 2 * wave,
            "warm_up_rows": max(round(max(self._rate * seconds / 6, buffers)), 2),
            **probe_keys,
        }
        changes = {"probe": probe, "duration_s": seconds, "epochs": _MOST_EPOCHS, "repeats": 1}
        changes |= {"tracking.enabled": False}
        asked = [c for option in job.experiment.axes.values() for c in option.trial_changes()]
        changes |= {change.key: change.value for change in asked}
        if self.evicting and stage in ("whole", "read", "load", "store"):
            changes["cache"] = "cold"
        elif stage in ("decode", "transfer", "step"):
            changes["cache"] = "keep"
        for key, value in changes.items():
            job = job.changed(key, value, folder)
        (result,) = self.session.run([job])
        result.warnings += [change.warning for change in asked]
        read = sum(max(rank.samples for rank in epoch.ranks) for epoch in result.epochs)
        if stage == "decode":  # it read only the tasks that it kept in memory
            self.read_rows += min(read, 256 * loader.batch_size)
        elif stage not in ("transfer", "step"):
            self.read_rows += read
        self._durations.append(time.monotonic() - start)
        return result
