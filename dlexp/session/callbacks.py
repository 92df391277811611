"""Call the user's `hydra.callbacks` at the points where Hydra itself would."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from dlexp.config.command import Command, Job
from dlexp.errors import DlexpError, UsageError
from dlexp.results.schema import Result


class HydraCallbacks:
    """The callbacks of one command. They run only on node 0, and never in measured time."""

    def __init__(self, command: Command) -> None:
        self._command = command
        try:
            self._theirs = Callbacks(command.jobs[0].composed)
        except HydraException as error:
            raise UsageError(f"Cannot make hydra.callbacks: {error}") from None

    def _config(self, job: Job) -> DictConfig:
        """Return the job's composed config, with the `hydra` keys that Hydra's launcher sets."""
        assert job.composed is not None
        config = copy.deepcopy(job.composed)
        with read_write(config.hydra), open_dict(config.hydra):
            config.hydra.runtime.output_dir = str(job.folder)
            config.hydra.run.dir = config.hydra.sweep.dir = str(self._command.folder)
            config.hydra.job.num, config.hydra.job.id = job.origin, str(job.origin)
        return config

    @contextmanager
    def around_the_command(self) -> Iterator[None]:
        """Call the start callbacks of the run or sweep before the block, and the end ones after."""
        command, theirs = self._command, self._theirs
        if not theirs.callbacks or command.only is not None:
            yield
            return
        given: dict[str, Any] = {
            "config": self._config(command.jobs[0]),
            "config_name": command.config_name,
        }
        (theirs.on_multirun_start if command.sweep else theirs.on_run_start)(**given)
        try:
            yield
        finally:
            (theirs.on_multirun_end if command.sweep else theirs.on_run_end)(**given)

    def job_starts(self, job: Job, task: Callable[..., object]) -> None:
        """Call `on_job_start`, unless the job is one of dlexp's own probes."""
        if self._theirs.callbacks and not job.experiment.probe:
            self._theirs.on_job_start(self._config(job), task_function=task)

    def job_ended(self, job: Job, result: Result) -> None:
        """Call `on_job_end`. The job's return value is its `Result`, or the error if it failed."""
        if self._theirs.callbacks and not job.experiment.probe:
            config, is_ok = self._config(job), result.status == "ok"
            returned = JobReturn(
                overrides=job.overrides,
                cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
                hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
                working_dir=str(job.folder),
                task_name=config.hydra.job.name,
                status=JobStatus.COMPLETED if is_ok else JobStatus.FAILED,
            )
            returned.return_value = result if is_ok else DlexpError(result.error)
            self._theirs.on_job_end(config, returned)
