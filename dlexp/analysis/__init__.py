"""Questions that take several jobs to answer, each chosen by the results so far."""

from dlexp.config.jobs import Command
from dlexp.nodes.launch import Launch
from dlexp.results.console import Screen
from dlexp.results.schema import Result
from dlexp.session.follow import follow
from dlexp.session.run import execute


def perform(command: Command, screen: Screen) -> list[Result]:
    """Run the command's jobs, or the study that its config asks for."""
    if (launch := Launch.find()).rank:
        return follow(command, Screen(quiet=True) if launch.spare else screen)
    if all(job.experiment.payoff is None for job in command.jobs):
        return execute(command, screen)
    from dlexp.analysis.payoff import study

    return study(command, screen)
