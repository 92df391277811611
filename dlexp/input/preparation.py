"""Do what comes before a first read: generate the data, copy it to a local server, and list it."""

import time
from pathlib import Path
from typing import NamedTuple, cast

from filelock import FileLock

from dlexp.contracts import Dataset, Store, Synthetic
from dlexp.errors import UsageError, writing
from dlexp.index import Index
from dlexp.input.listing import Progress, StoreView, build_index, shown
from dlexp.input.location import DataLocation
from dlexp.input.manifest import keep_listing
from dlexp.scratch import TMPDIR_REMEDY


def ensure_synthetic(link: Progress, synthetic: Synthetic, store: Store) -> int:
    """Generate the missing files, under a lock, and return how many there were."""
    from dlexp.demo.generate import generate, kept_folder

    lock = Path(f"{kept_folder(synthetic)}.lock")
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock).acquire()
    except OSError as error:
        raise UsageError(
            f"Cannot use {lock.parent}: {error.strerror}. Set DLEXP_CACHE_DIR."
        ) from None
    with held:
        return generate(synthetic, store, shown(link, "generating synthetic data"))


class Timings(NamedTuple):
    listing_s: float
    load_s: float | None


def _place(link: Progress, dataset: Dataset, location: DataLocation) -> None:
    if dataset.path is None and dataset.synthetic is not None:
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
            shown(link, "copying to the server"),
        )
    location.store.preload()


def place_copy(link: Progress, dataset: Dataset, location: DataLocation) -> None:
    """For a node that gets its index from another: its own synthetic data and local server."""
    _place(link, dataset, location)
    StoreView(location.store, link).prepare_once()


def make_ready(link: Progress, dataset: Dataset, location: DataLocation, folder: Path) -> Timings:
    """Do all that comes before a first read, and save the index in `folder`."""
    _place(link, dataset, location)
    store = location.store

    listing = StoreView(store, link, location.selection, dataset.companions)

    def list_now() -> Index:
        link.begin("listing", waits_for=store.where())
        index = build_index(dataset, listing)
        link.begin("")
        return index

    start, index = time.perf_counter(), None
    if dataset.manifest:
        link.begin("listing")  # no time limit, since another process may be at it
        keep_listing(dataset, location, list_now, folder)
        link.begin("")
    else:
        index = list_now()
    listing_s = time.perf_counter() - start - (listing.load_s or 0)
    if index:
        with writing(f"the index into {folder}", TMPDIR_REMEDY):
            index.save(folder)
    listing.prepare_once()
    return Timings(listing_s, listing.load_s)
