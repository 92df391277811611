"""What an earlier run of a sweep left of a job."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dlexp.config.jobs import Command, Job, expand
from dlexp.errors import UsageError
from dlexp.nodes.launch import Launch
from dlexp.results.finding import read_sweep
from dlexp.results.schema import FILE_NAME, Result, load
from dlexp.results.tracking import flatten
from dlexp.secrets import MASK, redact

CHECKPOINT = "checkpoint.json"
"""A job's result after its last whole repeat, until it has finished."""


def resumed(folder: Path, words: list[str], config_dir: str | None, config_name: str) -> Command:
    """With no words, the command that the folder remembers."""
    if not words:
        stored: dict[str, Any] = read_sweep(folder)
        words, config_dir = stored["overrides"], config_dir or stored.get("config_dir")
        config_name = stored.get("config_name", config_name)
        if any(MASK in word for word in words):
            raise UsageError("The sweep's secrets were not stored. Add its whole command again.")
    elif not Launch.find().rank:  # only node 0 has the folder
        read_sweep(folder)
    command = expand([*words, f"hydra.sweep.dir={folder}"], True, config_dir, config_name)
    if command.optimiser or any(job.experiment.payoff for job in command.jobs):
        raise UsageError("A study chooses its jobs as it goes, and cannot be resumed.")
    return replace(command, words=words, resume=True)


def earlier(job: Job) -> Result | None:
    """Its result if it succeeded, or else its finished repeats."""
    for name in (FILE_NAME, CHECKPOINT):
        if (job.folder / name).exists():
            result = load(job.folder / name)
            _check_same(job, result)
            if result.status == "ok" or name == CHECKPOINT:
                result.folder = str(job.folder)
                return result
    return None


def _check_same(job: Job, result: Result) -> None:
    then: dict[str, Any] = dict(flatten(result.config))
    for key, value in flatten(redact(job.config)):
        shared_out = key == "loader.workers" and job.asked["loader"].get("workers") == "auto"
        if then.get(key, value) != value and not shared_out and not key.startswith("tracking."):
            raise UsageError(
                f"{job.folder} ran with {key}={then[key]}, and this job has {value}. "
                "Resume with the sweep's own command, or start a new one."
            )
