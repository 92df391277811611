"""Submit each job of a sweep to an allocation of its own, through submitit.

Only the settings of Hydra's launcher are used. Its own `launch` would write secrets to disk, and
give up on the whole sweep at the first cancelled job. Each allocation writes its job's folder,
which must be on a shared file system. The submitting process then ranks and logs the jobs.
"""

import itertools
import json
import os
import platform
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from dlexp.config.command import Command, Job
from dlexp.display.console import Screen
from dlexp.errors import UsageError, describe
from dlexp.results.schema import FILE_NAME
from dlexp.runtime import process_state

SWEEP_VARIABLE = "DLEXP_SWEEP"
"""The environment variable that passes the command to the jobs. No file may hold its secrets."""
_SHARED_KEYS = (
    *("timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes"),
    *("name", "stderr_to_stdout"),
)
_FIRST_POLL_S, _LONGEST_POLL_S = 1.0, 15.0
_HYDRAS_PARALLELISM = 256
"""The default of `hydra.launcher.array_parallelism`."""
_GPUS = "CUDA_VISIBLE_DEVICES"
_OWN_PLACE = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
"""These variables say how to reach Slurm, and do not describe an allocation, so jobs keep them."""


class _Span(NamedTuple):
    """When a job ran, by the modification times of its files, and on which hosts."""

    start: float
    stop: float
    hosts: set[str]


def run_all(
    command: Command, jobs: Mapping[int, Job], screen: Screen, check: Callable[[], None]
) -> dict[int, str]:
    """Submit the jobs, and wait until all have ended.

    Return a warning for each job that shared a node with another, by the job's number.

    Args:
        command: The sweep, whose `launcher` has submitit's settings.
        jobs: The jobs to run, by their numbers in the sweep.
        screen: Shows each allocation's id, and any job that left no result.
        check: Is called while waiting. If it raises `KeyboardInterrupt`, the jobs are cancelled.
    """
    import submitit

    settings = dict(command.launcher or {})
    cluster = "slurm" if settings.pop("_target_").endswith("SlurmLauncher") else "local"
    if cluster == "slurm" and not _asks_for_parallel_jobs(command, settings):
        settings["array_parallelism"] = 1
    sweep: dict[str, Any] = {
        "words": list(command.words),
        "config": [command.config_dir and str(command.config_dir), command.config_name],
        "cwd": os.getcwd(),
        "folder": str(command.folder),
        "folders": [str(job.folder) for job in command.jobs],
    }
    if cluster == "local":
        sweep["gpus"] = _local_gpus(settings.get("gpus_per_node"))
    process_state.set_variable(SWEEP_VARIABLE, json.dumps(sweep))
    for mark in (mark for job in jobs.values() for mark in _marks(job)):
        mark.unlink()
    submitted: dict[int, Any] = {}
    try:
        first = {"slurm_max_num_timeout": settings.pop("max_num_timeout", 0)}
        executor = submitit.AutoExecutor(settings.pop("submitit_folder"), cluster, **first)
        executor.update_parameters(
            **{k if k in _SHARED_KEYS else f"{cluster}_{k}": v for k, v in settings.items()}
        )
        # Local jobs run one after another, because they would slow each other down.
        for numbers in [list(jobs)] if cluster == "slurm" else [[number] for number in jobs]:
            with _without_own_allocation():
                allocations = executor.map_array(in_allocation, numbers) if numbers else []
            submitted |= zip(numbers, allocations, strict=True)
            for number in numbers:
                screen.say(f"  {jobs[number].name} is job {submitted[number].job_id}")
            _wait(allocations, _queued if cluster == "slurm" else _running, check)
    except KeyboardInterrupt:
        for allocation in submitted.values():
            allocation.cancel(check=False)
        raise
    except (RuntimeError, ValueError, OSError) as error:
        raise UsageError(f"submitit cannot submit the jobs: {describe(error)}") from None
    spans = {}
    for number, allocation in submitted.items():
        job, logs = jobs[number], [allocation.paths.stdout, allocation.paths.stderr]
        if not (job.folder / FILE_NAME).exists():
            screen.error(f"{job.name} has no result. See {allocation.paths.stderr}")
        if marks := _marks(job):  # even a killed job's logs show when it last ran
            times = [file.stat().st_mtime for file in (*marks, *logs) if file.exists()]
            spans[number] = _Span(min(times), max(times), {mark.stem for mark in marks})
    return _shared_nodes(spans, jobs)


def _asks_for_parallel_jobs(command: Command, settings: Mapping[str, Any]) -> bool:
    """Return whether the user has chosen how many jobs Slurm may run at once.

    Otherwise the jobs run one at a time. Side by side they would compete for the storage, and
    maybe for a node, so each would measure the others' load too.
    """
    is_typed = any("hydra.launcher.array_parallelism=" in word for word in command.words)
    return is_typed or settings.get("array_parallelism") not in (None, _HYDRAS_PARALLELISM)


def _local_gpus(wanted: int | None) -> str | None:
    """Return CUDA_VISIBLE_DEVICES for a job on this machine, or None to leave it unset.

    submitit would hide every GPU or, with `gpus_per_node`, take the machine's first ones, even
    those that the user has hidden.
    """
    visible = os.environ.get(_GPUS)
    if wanted is None:
        return visible
    names = map(str, range(wanted)) if visible is None else visible.split(",")[:wanted]
    return ",".join(names)


@contextmanager
def _without_own_allocation() -> Iterator[None]:
    """Hide this process's rank and Slurm variables in the block, so that jobs do not inherit them.

    A sweep is often submitted from a shell inside an allocation. Slurm overwrites only some of that
    allocation's variables in a new job, and the rest would give its tasks a wrong rank or size.
    """
    names = [name for name in _OWN_PLACE if name in os.environ]
    if "SLURM_JOB_ID" in os.environ:
        inherited = (name for name in os.environ if name.startswith(("SLURM_", "SLURMD_")))
        names += [name for name in inherited if name not in _SLURM_SETTINGS]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _marks(job: Job) -> list[Path]:
    """Return the marker files that the job wrote when it started, one for each of its hosts."""
    return list(job.folder.glob(".hydra/*.host"))


def _wait(
    allocations: list[Any], busy: Callable[[list[Any]], bool], check: Callable[[], None]
) -> None:
    pause = _FIRST_POLL_S
    while allocations and busy(allocations):
        for _ in range(round(10 * pause)):
            check()
            time.sleep(0.1)
        pause = min(1.1 * pause, _LONGEST_POLL_S)


def _running(allocations: list[Any]) -> bool:
    return not all(allocation.done() for allocation in allocations)


def _queued(allocations: list[Any]) -> bool:
    """Return whether `squeue` still lists any job of the array.

    submitit's own check uses `sacct`, which does not work on a cluster without accounting.
    """
    array = allocations[0].job_id.partition("_")[0]
    said = subprocess.run(["squeue", "-h", "-o", "%i", "-j", array], capture_output=True, text=True)
    if said.returncode:  # Slurm has forgotten the jobs, or its controller is just busy
        return "Invalid job id" not in said.stderr
    return bool(said.stdout.strip())


def _shared_nodes(spans: Mapping[int, _Span], jobs: Mapping[int, Job]) -> dict[int, str]:
    """Return a warning for each job that ran on a host at the same time as another job."""
    warnings = {}
    for (one, ours), (other, theirs) in itertools.permutations(spans.items(), 2):
        overlap = ours.start < theirs.stop and theirs.start < ours.stop
        if overlap and (both := ours.hosts & theirs.hosts):
            warnings[one] = (
                f"It shared {min(both)} with {jobs[other].name}, which may have slowed both. Add "
                "+hydra.launcher.additional_parameters.exclusive=true."
            )
    return warnings


def in_allocation(number: int) -> None:
    """Run the sweep's job with this number. submitit calls this in each task of its allocation."""
    sweep = json.loads(os.environ.pop(SWEEP_VARIABLE))
    os.chdir(sweep["cwd"])
    if "gpus" in sweep:
        os.environ.pop(_GPUS, None)
        if sweep["gpus"] is not None:
            os.environ[_GPUS] = sweep["gpus"]
    Path(sweep["folders"][number], ".hydra", f"{platform.node()}.host").touch()
    with suppress(KeyboardInterrupt):  # the job was cancelled, which its result records
        resolve_name("dlexp.dispatch:perform_one")(sweep, number)
