"""Send each job of a sweep to an allocation of its own, through submitit.

Hydra's launcher gives only the settings. Its own `launch` would store secrets, and give up on the
whole sweep at the first job that is cancelled. Each allocation writes its job's folder, which must
be on a shared file system. The process that submitted them ranks the jobs and logs them.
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

from dlexp.config.jobs import Command, Job
from dlexp.display.console import Screen
from dlexp.errors import UsageError, describe
from dlexp.results.schema import FILE_NAME
from dlexp.runtime import process_state

SWEEP_VARIABLE = "DLEXP_SWEEP"
"""The command, which may hold secrets and so goes into no file."""
_SHARED_KEYS = (
    *("timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes"),
    *("name", "stderr_to_stdout"),
)
_FIRST_POLL_S, _LONGEST_POLL_S = 1.0, 15.0
_GPUS = "CUDA_VISIBLE_DEVICES"
_OWN_PLACE = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
"""These say how to reach Slurm, and describe no allocation."""


class _Span(NamedTuple):
    start: float
    stop: float
    hosts: set[str]


def run_all(
    command: Command, jobs: Mapping[int, Job], screen: Screen, check: Callable[[], None]
) -> dict[int, str]:
    """Return when all have ended, with a warning for each that shared a node."""
    import submitit

    settings = dict(command.launcher or {})
    cluster = "slurm" if settings.pop("_target_").endswith("SlurmLauncher") else "local"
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
        # On this machine they take turns, or each would slow the others.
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
        if marks := _marks(job):  # a job that was killed still has a last line in its log
            times = [file.stat().st_mtime for file in (*marks, *logs) if file.exists()]
            spans[number] = _Span(min(times), max(times), {mark.stem for mark in marks})
    return _shared_nodes(spans, jobs)


def _local_gpus(wanted: int | None) -> str | None:
    """Return CUDA_VISIBLE_DEVICES for a job on this machine, or None to leave it unset.

    submitit would hide every GPU, or with `gpus_per_node` take the machine's first ones, even those
    that the user has hidden.
    """
    visible = os.environ.get(_GPUS)
    if wanted is None:
        return visible
    names = map(str, range(wanted)) if visible is None else visible.split(",")[:wanted]
    return ",".join(names)


@contextmanager
def _without_own_allocation() -> Iterator[None]:
    """Hide the variables that describe this process's place, which the jobs would inherit.

    A sweep is often submitted from a shell inside an allocation. Slurm overwrites only some of that
    allocation's variables in a new job, and the rest would give its tasks a wrong place or size.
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
    """Return the file that the job has left for each of its hosts, on starting there."""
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
    """submitit asks `sacct`, which a cluster without accounting cannot answer."""
    array = allocations[0].job_id.partition("_")[0]
    said = subprocess.run(["squeue", "-h", "-o", "%i", "-j", array], capture_output=True, text=True)
    if said.returncode:  # it has forgotten them, or else its controller is only busy
        return "Invalid job id" not in said.stderr
    return bool(said.stdout.strip())


def _shared_nodes(spans: Mapping[int, _Span], jobs: Mapping[int, Job]) -> dict[int, str]:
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
    """Be one task of a job."""
    sweep = json.loads(os.environ.pop(SWEEP_VARIABLE))
    os.chdir(sweep["cwd"])
    if "gpus" in sweep:
        os.environ.pop(_GPUS, None)
        if sweep["gpus"] is not None:
            os.environ[_GPUS] = sweep["gpus"]
    Path(sweep["folders"][number], ".hydra", f"{platform.node()}.host").touch()
    with suppress(KeyboardInterrupt):  # it was cancelled, and its result says so
        resolve_name("dlexp.dispatch:perform_one")(sweep, number)
