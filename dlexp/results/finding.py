"""Open the results that a folder, a file or an MLflow run id stands for."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from dlexp.errors import UsageError, describe
from dlexp.results.schema import FILE_NAME, Result, load
from dlexp.results.tracking import connect, database_file

SWEEP_FILE = "multirun.yaml"


def in_folder(folder: Path) -> tuple[list[Result], list[str]]:
    """Return the results in job order, and the names of a sweep's jobs that have none."""
    if folder.is_file() or (folder / FILE_NAME).exists():
        return [load(folder)], []
    places = sorted(
        (file.parent for file in folder.glob(f"*/{FILE_NAME}")), key=lambda p: (len(p.name), p.name)
    )
    jobs: dict[str, list[str]] = {}
    if (folder / SWEEP_FILE).exists():
        jobs = read_sweep(folder)["jobs"]
        places = [folder / name for name in jobs]
    results = [load(place) for place in places if (place / FILE_NAME).exists()]
    if not results:
        raise UsageError(f"There is no {FILE_NAME} in {folder}, or in the folders of its jobs.")
    return results, name_jobs(
        jobs, [job for job in jobs if not (folder / job / FILE_NAME).exists()]
    )


def name_jobs(jobs: Mapping[str, Sequence[str]], chosen: Sequence[str]) -> list[str]:
    """Name jobs that have no result by their folder and by the overrides that the sweep varies.

    Args:
        jobs: The overrides of every job of the sweep, by its folder.
        chosen: The folders of the jobs to name.
    """
    names = []
    for job in chosen:
        own = [word for word in jobs[job] if not all(word in other for other in jobs.values())]
        names.append(f"job {job} ({' '.join(own)})" if own else f"job {job}")
    return names


def read_sweep(folder: Path) -> dict[str, Any]:
    """Return the content of a sweep's multirun.yaml."""
    try:
        stored = yaml.safe_load((folder / SWEEP_FILE).read_bytes())
        stored["overrides"] = [str(word) for word in stored["overrides"]]
        stored["jobs"] = {str(job): list(map(str, own)) for job, own in stored["jobs"].items()}
    except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{folder / SWEEP_FILE} is not that of a sweep: {describe(error)}"
        ) from None
    return dict(stored)


def find(name: str, uri: str) -> tuple[list[Result], list[str]]:
    """Return what `in_folder` does for a path, or the result of an MLflow run id under `uri`."""
    path = Path(name).expanduser()
    if path.exists():
        return in_folder(path)
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        raise UsageError(f"{name} is no folder, and no MLflow run id.")
    if (file := database_file(uri)) and not file.exists():
        raise UsageError(f"There is no {file} to hold run {name}. Add tracking.uri=URI.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            client = connect(uri)
            client.get_run(name)
            copy = client.download_artifacts(name, FILE_NAME, folder)
        except Exception as error:
            raise UsageError(f"Cannot get run {name} from {uri}: {describe(error)[:300]}") from None
        return [load(copy)], []
