"""Write synthetic data, and only ever into a place that is empty or holds the same data."""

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
_FORMAT = 1  # raise it when a generator's output changes, so that kept data is made anew
_WRITES_AT_ONCE = 256


def _identity(synthetic: Synthetic) -> bytes:
    options = synthetic.model_dump(exclude={"count"})
    identity = {"format": _FORMAT, "kind": type(synthetic).__name__, **options}
    return json.dumps(identity, sort_keys=True).encode()


def kept_folder(synthetic: Synthetic) -> Path:
    """Where this data lives when the user names no path."""
    digest = hashlib.sha256(_identity(synthetic)).hexdigest()[:8]
    return cache_dir().absolute() / f"{type(synthetic).__name__}-{synthetic.count}-{digest}"


def generate(synthetic: Synthetic, store: Store, progress: Callable[[int, int], None]) -> int:
    """Write the missing files, and return how many. Nothing is replaced or deleted."""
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
    with ThreadPoolExecutor(max(usable_cpus(), 8)) as pool:  # a remote write mostly waits
        for done in range(0, len(items), _WRITES_AT_ONCE):
            progress(done, len(items))
            list(pool.map(write, items[done : done + _WRITES_AT_ONCE]))
