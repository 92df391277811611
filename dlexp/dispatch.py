"""Hand a command to what runs it: a follower node, a study, or a plain session."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dlexp.cluster.launch import Launch
from dlexp.config.command import Command
from dlexp.config.jobs import expand
from dlexp.display.console import Screen
from dlexp.errors import UsageError
from dlexp.results.schema import Result
from dlexp.session.follower import follow
from dlexp.session.leader import execute

_STUDIES = {
    "explain": "dlexp.studies.explain:explain",
    "tune": "dlexp.studies.tune:tune",
    "size": "dlexp.studies.size:size",
    "optimise": "dlexp.studies.optimise:optimise",
    "payoff": "dlexp.studies.payoff:study",
}


def perform(command: Command, screen: Screen, study: str | None = None) -> list[Result]:
    """Run the command's jobs, or the study that the verb or the config asks for.

    Args:
        command: What `config.jobs.expand` returned.
        screen: Where progress and tables are shown.
        study: "explain", "tune" or "size", or None for a plain run or sweep.

    Example:
        results = perform(expand(["loader=pipeline"]), Screen())
    """
    if (launch := Launch.find()).rank:
        return follow(command, Screen(quiet=True) if launch.spare else screen, brief=bool(study))
    command = replace(command, verb=study)
    if study is None and command.optimiser:
        study = "optimise"
    elif study is None and any(job.experiment.payoff for job in command.jobs):
        study = "payoff"
    if study is None:
        return execute(command, screen)
    if command.launcher:
        raise UsageError("A study chooses each job by the last one, so it takes no launcher.")
    return list(resolve_name(_STUDIES[study])(command, screen))


def perform_one(sweep: dict[str, Any], number: int) -> list[Result]:
    """Run job `number` of a submitted sweep in this allocation. Finished repeats are kept."""
    command = expand(sweep["words"], True, *sweep["config"])
    folders = map(Path, sweep["folders"])
    jobs = [replace(job, folder=folder) for job, folder in zip(command.jobs, folders, strict=True)]
    command = replace(command, jobs=jobs, folder=Path(sweep["folder"]), only=number, resume=True)
    return perform(command, Screen())
