"""Do what comes before a first read: generate the data, copy it to a local server, and list it."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from dlexp.contracts import Dataset, Store, Synthetic
from dlexp.errors import UsageError, writing
from dlexp.input.listing import Progress, StoreView, build_index, shown
from dlexp.input.location import DataLocation
from dlexp.input.manifest import Manifest
from dlexp.runtime import heartbeat, locks
from dlexp.runtime.scratch import TMPDIR_REMEDY


def ensure_synthetic(link: Progress, synthetic: Synthetic, store: Store) -> int:
    """Generate the missing files, under a lock, and return how many there were."""
    from dlexp.demo.generate import generate, kept_folder

    lock = Path(f"{kept_folder(synthetic)}.lock")
    link.begin("listing", waits_for=store.where())
    with ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locks.held(lock, f"the synthetic data in {store.where()}"))
        except OSError as error:
            raise UsageError(
                f"Cannot use {lock.parent}: {error.strerror}. Set DLEXP_CACHE_DIR."
            ) from None
        # A pool of threads makes the files, and one file may take long.
        stack.enter_context(heartbeat.while_computing(any_thread=True))
        count = generate(synthetic, store, shown(link, "generating synthetic data", store.where()))
    link.begin("")
    return count


class Timings(NamedTuple):
    listing_s: float
    load_s: float | None


def _place(link: Progress, dataset: Dataset, location: DataLocation) -> None:
    if dataset.path is None and dataset.synthetic is not None:
        with locks.limited_to(location.stall_timeout_s):
            ensure_synthetic(link, dataset.synthetic, location.origin)
    if location.backing:
        from dlexp.demo.copy import copy

        chosen = cast(
            Store, StoreView(location.origin, link, location.selection, dataset.companions)
        )
        copy(
            chosen,
            location.backing,
            location.store,
            location.room,
            shown(link, "copying to the server", location.origin.where()),
        )
        link.begin("")
    location.store.preload()


def place_copy(link: Progress, dataset: Dataset, location: DataLocation) -> None:
    """Prepare the data on a node that gets its index from another node.

    The node still generates its own synthetic data, and fills its own local server.
    """
    _place(link, dataset, location)
    StoreView(location.store, link).prepare_once()


def make_ready(link: Progress, dataset: Dataset, location: DataLocation, folder: Path) -> Timings:
    """Do all that comes before a first read, and save the index in `folder`.

    The folder holds a copy of a manifest's index. So workers that start later get this listing,
    even if the manifest has been deleted or replaced by then.
    """
    _place(link, dataset, location)
    view = StoreView(location.store, link, location.selection, dataset.companions)
    list_now = partial(build_index, dataset, view)
    start = time.perf_counter()
    link.begin("listing", waits_for=location.store.where())
    with locks.limited_to(location.stall_timeout_s):
        if dataset.manifest:
            index = Manifest(dataset, location, view, list_now).index()
        else:
            index = list_now()
    link.begin("")
    listing_s = time.perf_counter() - start - (view.load_s or 0)
    with writing(f"the index into {folder}", TMPDIR_REMEDY):
        index.save(folder)
    view.prepare_once()
    return Timings(listing_s, view.load_s)
