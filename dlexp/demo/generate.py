"""Write synthetic data, but only into a folder that is empty or already holds the same data."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from dlexp.contracts import Read, Store, Synthetic
from dlexp.errors import UsageError
from dlexp.runtime.host import cache_dir, usable_cpus

T = TypeVar("T")
MARKER = ".dlexp-synthetic.json"
# Increase this when a generator's output changes, so that cached data is generated again.
_FORMAT = 1
_WRITES_AT_ONCE = 256


def _identity(synthetic: Synthetic) -> bytes:
    """Return the marker file's content. It leaves out `count`, so that a folder can be extended."""
    options = synthetic.model_dump(exclude={"count"})
    identity = {"format": _FORMAT, "kind": type(synthetic).__name__, **options}
    return json.dumps(identity, sort_keys=True).encode()


def kept_folder(synthetic: Synthetic) -> Path:
    """Return the folder in dlexp's cache that holds this data when the user gives no path."""
    digest = hashlib.sha256(_identity(synthetic)).hexdigest()[:8]
    return cache_dir().absolute() / f"{type(synthetic).__name__}-{synthetic.count}-{digest}"


def generate(synthetic: Synthetic, store: Store, progress: Callable[[int, int], None]) -> int:
    """Write the files that are missing, and return their number. No file is replaced or deleted.

    Args:
        synthetic: Defines the files' names and contents.
        store: The folder to write to. It is refused if it holds any other files.
        progress: Is called with the number of files done and the total.
    """
    keys, identity = synthetic.keys(), _identity(synthetic)
    found = dict(store.list(lambda name: name.startswith(".dlexp-partial-") or name == ".DS_Store"))
    marker = found.pop(MARKER, None)
    ours = marker is not None and store.read(Read(MARKER, 0, marker)) == identity
    if marker is not None and not ours:
        raise UsageError(
            f"{store.where()} holds synthetic data of other settings. Choose a new place."
        )
    if others := found.keys() - (keys if ours else ()):
        raise UsageError(
            f"{store.where()} already holds {len(others)} other file(s), such as {min(others)}. "
            "dlexp generates only into an empty place."
        )
    if not ours:
        store.write(MARKER, identity)
    missing = [position for position, key in enumerate(keys) if key not in found]
    write_all(lambda i: store.write(keys[i], synthetic.content(i)), missing, progress)
    return len(missing)


def write_all(
    write: Callable[[T], None], items: Sequence[T], progress: Callable[[int, int], None]
) -> None:
    """Call `write` on every item in a thread pool, reporting the items done and the total."""
    # a remote write mostly waits for the server
    with ThreadPoolExecutor(max(usable_cpus(), 8)) as pool:
        for done in range(0, len(items), _WRITES_AT_ONCE):
            progress(done, len(items))
            list(pool.map(write, items[done : done + _WRITES_AT_ONCE]))
