"""Open the results that a folder, a file or an MLflow run id stands for."""

import re
import tempfile
from pathlib import Path

import yaml

from dlexp.errors import UsageError, describe
from dlexp.results.schema import FILE_NAME, Result, load
from dlexp.results.tracking import connect, database_file

SWEEP_FILE = "multirun.yaml"


def in_folder(folder: Path) -> tuple[list[Result], list[str]]:
    """The results in job order, and the folders of a sweep's jobs that have none."""
    if folder.is_file() or (folder / FILE_NAME).exists():
        return [load(folder)], []
    places = sorted(
        (file.parent for file in folder.glob(f"*/{FILE_NAME}")), key=lambda p: (len(p.name), p.name)
    )
    if (folder / SWEEP_FILE).exists():
        places = [folder / name for name in read_sweep(folder)["jobs"]]
    results = [load(place) for place in places if (place / FILE_NAME).exists()]
    if not results:
        raise UsageError(f"There is no {FILE_NAME} in {folder}, or in the folders of its jobs.")
    return results, [place.name for place in places if not (place / FILE_NAME).exists()]


def read_sweep(folder: Path) -> dict[str, list[str]]:
    try:
        stored = yaml.safe_load((folder / SWEEP_FILE).read_bytes())
        for key in ("overrides", "jobs"):
            stored[key] = [str(entry) for entry in stored[key]]
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise UsageError(
            f"{folder / SWEEP_FILE} is not that of a sweep: {describe(error)}"
        ) from None
    return dict(stored)


def find(name: str, uri: str) -> tuple[list[Result], list[str]]:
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
