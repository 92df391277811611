"""Keep track of a command's jobs, and decide which of them run next."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from dlexp.config.command import Job
from dlexp.results.finding import name_jobs
from dlexp.results.schema import Result
from dlexp.session.repeats import limit_reached, undecided


@dataclass
class Schedule:
    """The jobs of a command and their results so far. A job's number is its position in `jobs`."""

    jobs: list[Job] = field(default_factory=list)
    begun: dict[int, Result] = field(default_factory=dict)
    """The results that repeats are being added to."""
    finished: dict[int, Result] = field(default_factory=dict)
    """The final results, whether or not their jobs succeeded."""

    def repeats_done(self, number: int) -> int:
        return len(self.begun[number].trials) if number in self.begun else 0

    def due(self, numbers: range, spent_s: float) -> list[int]:
        """Return those of `numbers` that need another repeat, after `spent_s` seconds of running.

        If none does, the caller finishes the jobs of `repeats=auto`. They stay open until then,
        because a neighbour's next repeat may leave them undecided again. A job that has reached a
        limit while it is undecided gets a note.
        """
        unfinished = [number for number in numbers if number not in self.finished]
        auto = [n for n in unfinished if self.jobs[n].experiment.repeats == "auto"]
        if due := [n for n in unfinished if n not in auto or not self.repeats_done(n)]:
            return due
        measured = {n: r for n, r in self.finished.items() if n in numbers and r.status == "ok"}
        close = undecided(measured | {n: self.begun[n] for n in auto}) if auto else set()
        limits = {
            number: limit_reached(self.jobs[number].experiment, self.begun[number], spent_s)
            for number in auto
            if number in close
        }
        if due := [number for number, limit in limits.items() if limit is None]:
            return due
        for number, limit in limits.items():
            note = f"repeats=auto ended at {limit}, with this job still undecided."
            self.begun[number].notes.append(note)
        return []

    def unfinished(self) -> list[int]:
        """Return the jobs that have begun and have no final result."""
        return sorted(self.begun.keys() - self.finished.keys())

    def absent(self, sweep_folder: Path) -> list[str]:
        """Name the jobs that have no result, as `dlexp report` does from the sweep's folder."""
        folders = [os.path.relpath(job.folder, sweep_folder) for job in self.jobs]
        jobs = {name: job.overrides for name, job in zip(folders, self.jobs, strict=True)}
        return name_jobs(jobs, [name for n, name in enumerate(folders) if n not in self.finished])
