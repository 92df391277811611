"""Find an experiment's data, make it where it is synthetic, and list it."""

import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from dlexp.contracts import Dataset, Experiment, Store, Synthetic
from dlexp.demo.generate import generate, kept_folder
from dlexp.errors import UsageError
from dlexp.runner.child import Link


def open_store(experiment: Experiment) -> Store:
    dataset = experiment.dataset
    if dataset.path is not None:
        return experiment.storage.open(dataset.path)
    assert dataset.synthetic is not None
    return experiment.storage.open(str(kept_folder(dataset.synthetic)))


def ensure_synthetic(
    synthetic: Synthetic, store: Store, progress: Callable[[int, int], None]
) -> int:
    """Under a lock, so that runs that start together make the data once."""
    lock = Path(f"{kept_folder(synthetic)}.lock")
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock).acquire()
    except OSError as error:
        raise UsageError(
            f"Cannot use {lock.parent}: {error.strerror}. Set DLEXP_CACHE_DIR."
        ) from None
    with held:
        return generate(synthetic, store, progress)


def generate_in_child(link: Link, synthetic: Synthetic, store: Store) -> int:
    def progress(done: int, total: int) -> None:
        if not done:
            link.begin("generating synthetic data", total)
        link.progress[0] = done

    return ensure_synthetic(synthetic, store, progress)


def list_in_child(link: Link, dataset: Dataset, store: Store, folder: Path) -> float:
    """Save the index in `folder`, and return how long listing took."""
    if dataset.path is None and dataset.synthetic is not None:
        generate_in_child(link, dataset.synthetic, store)
    link.begin("listing")
    start = time.perf_counter()
    index = dataset.index(store)
    seconds = time.perf_counter() - start
    index.save(folder)
    return seconds


def refuse_writing_into(store: Store, *outputs: Path | None) -> None:
    data = store.local_path("")
    for output in filter(None, outputs):
        if data and output.resolve().is_relative_to(Path(data).resolve()):
            raise UsageError(
                f"{output} lies inside the dataset {data}, and dlexp never writes into one. "
                "Run from another folder."
            )
