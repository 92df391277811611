"""Let Hydra's Optuna sweeper choose the jobs. dlexp takes the place of its launcher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.utils import instantiate

from dlexp.config.command import Command
from dlexp.config.jobs import variant
from dlexp.display.console import Screen
from dlexp.errors import DlexpError, UsageError, describe
from dlexp.results.schema import Result
from dlexp.runtime.secrets import redact_override
from dlexp.session.leader import Session, open_session


@dataclass
class _Launcher:
    """The launcher that Hydra's sweeper is given. It runs each set of overrides as a job."""

    session: Session
    command: Command

    def launch(self, batch: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        return [self._one(words, number) for number, words in enumerate(batch, initial_job_idx)]

    def _one(self, words: Sequence[str], number: int) -> JobReturn:
        answer = JobReturn(status=JobStatus.FAILED)
        folder, shown = self.command.folder / str(number), [*map(redact_override, words)]
        try:
            job = variant(self.command, words, folder)
        except UsageError as error:  # these values cannot run, and are listed as skipped
            fixed = self.command.jobs[0]
            overrides = [*fixed.overrides, *shown]
            job = replace(fixed, folder=folder, overrides=overrides, refusal=str(error))
        (result,) = self.session.run([replace(job, name=" ".join(shown))])
        answer.status = JobStatus.COMPLETED if result.status == "ok" else JobStatus.FAILED
        answer.return_value = result.summary.samples_per_s or DlexpError(result.error)
        return answer


def optimise(command: Command, screen: Screen) -> list[Result]:
    """Run the jobs that Optuna chooses, and return all their results."""
    import optuna

    assert command.optimiser is not None
    settings, space = command.optimiser
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with open_session(command, screen) as session:
        command.save_config([])
        sweeper: Any = instantiate(settings.hydra.sweeper).sweeper
        sweeper.config = settings
        sweeper.hydra_context = sweeper.launcher = _Launcher(session, command)
        try:
            sweeper.sweep(space)
        except DlexpError:
            raise
        except Exception as error:
            raise DlexpError(f"Optuna's sweeper stopped: {describe(error)}") from None
        finally:
            session.wrap_up()
    return session.results
