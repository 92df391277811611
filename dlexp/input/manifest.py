"""Keep a dataset's index in the file that `dataset.manifest` names, so that one process lists."""

import json
import os
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock

from dlexp import array_file
from dlexp.contracts import Dataset
from dlexp.errors import UsageError, writing
from dlexp.index import MANIFEST, Index
from dlexp.input.location import DataLocation, refuse_writing_into
from dlexp.secrets import redact


def keep_listing(
    dataset: Dataset, location: DataLocation, list_now: Callable[[], Index], folder: Path
) -> None:
    """Make `folder` the index of the manifest, which is first written if there is none."""
    assert dataset.manifest is not None
    path, about = Path(dataset.manifest).expanduser().absolute(), _about(dataset, location)
    is_new = not path.exists() and _write(path, about, location, list_now)
    try:
        stored, arrays = array_file.mapped(path, verify=True)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot use dataset.manifest={path}: {error}. Name a new file, or delete this one."
        ) from None
    again = "Delete it to list again."
    for key, value in about.items():
        if stored.get(key) != value:
            raise UsageError(
                f"The manifest {path} was made with {key}={stored.get(key)}, and this has "
                f"{key}={value}. Name another file. Or: {again}"
            )
    if versions := Index(arrays).versions:
        now = location.store.versions(list(versions))
        if stale := [key for key in versions if now.get(key) != versions[key]]:
            raise UsageError(
                f"{location.store.where(stale[0])} has changed since the manifest {path} was "
                f"made. {again}"
            )
    notes = stored["notes"]
    if not is_new:
        age = timedelta(seconds=round(max(time.time() - stored["created"], 0)))
        notes.append(
            f"The listing is that of the manifest {path}, made {age} ago. Files added since are "
            f"left out, and one that is gone or has another size is an error. {again}"
        )
    folder.mkdir(parents=True)
    (folder / MANIFEST).symlink_to(path)
    (folder / "notes.json").write_text(json.dumps(notes))


def _about(dataset: Dataset, location: DataLocation) -> dict[str, Any]:
    """Return all that the listing depends on, by the keys that set it."""
    options = json.loads(dataset.index_options())
    pattern = location.selection.pattern
    options["path"] = location.origin.where(pattern.text if pattern else "")
    options["_target_"] = f"{type(dataset).__module__}.{type(dataset).__name__}"
    first = ("_target_", "path")
    return {f"dataset.{key}": redact(options[key], key) for key in (*first, *options)}


def _write(
    path: Path, about: dict[str, Any], location: DataLocation, list_now: Callable[[], Index]
) -> bool:
    """List and write, unless another process does so first. Return whether this one did."""
    refuse_writing_into(location.origin, path, pattern=location.selection.pattern)
    remedy = "Set dataset.manifest to a place that can be written."
    with writing(path, remedy):
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(f"{path}.lock").acquire()
    with held:
        if path.exists():
            return False
        index, partial = list_now(), Path(f"{path}.{os.getpid()}.partial")
        stored = about | {"created": time.time(), "notes": redact(index.notes)}
        try:
            with writing(path, remedy):
                with partial.open("wb") as file:
                    array_file.write(file, stored, index.arrays)
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return True
