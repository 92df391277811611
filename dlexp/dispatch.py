"""Hand a command to what runs it: a follower node, a study, or a plain session."""

from dataclasses import replace
from pkgutil import resolve_name

from dlexp.cluster.launch import Launch
from dlexp.config.jobs import Command
from dlexp.display.console import Screen
from dlexp.results.schema import Result
from dlexp.session.follower import follow
from dlexp.session.leader import execute

_STUDIES = {
    "explain": "dlexp.analysis.explain:explain",
    "tune": "dlexp.analysis.tune:tune",
    "size": "dlexp.analysis.size:size",
    "optimise": "dlexp.analysis.optimise:optimise",
    "payoff": "dlexp.analysis.payoff:study",
}


def perform(command: Command, screen: Screen, study: str | None = None) -> list[Result]:
    """Run the command's jobs, or the study that the verb or the config asks for."""
    if (launch := Launch.find()).rank:
        return follow(command, Screen(quiet=True) if launch.spare else screen, brief=bool(study))
    command = replace(command, verb=study)
    if study is None and command.optimiser:
        study = "optimise"
    elif study is None and any(job.experiment.payoff for job in command.jobs):
        study = "payoff"
    if study is None:
        return execute(command, screen)
    return list(resolve_name(_STUDIES[study])(command, screen))
