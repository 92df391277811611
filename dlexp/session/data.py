"""Find an experiment's data, make it or serve it where that is asked for, and list it."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import psutil
from filelock import FileLock

from dlexp.contracts import Bytes, Dataset, Experiment, Read, Served, Storage, Store, Synthetic
from dlexp.demo.copy import copy
from dlexp.demo.generate import generate, kept_folder
from dlexp.demo.servers import Servers, serve
from dlexp.errors import UsageError, writing
from dlexp.results.schema import LocalServer
from dlexp.scratch import TMPDIR_REMEDY
from dlexp.session.listing import Progress, Selection, StoreView, build_index, shown
from dlexp.storage import patterns
from dlexp.storage.paths import scheme
from dlexp.storage.posix import Posix
from dlexp.tally import Tally


class _NoStore(Store):
    """For a dataset that reads for itself, from places that dlexp does not know."""

    def where(self, key: str = "") -> str:
        return "your dataset"

    def list(self, ignore: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        return iter(())

    def read(self, read: Read, into: memoryview | None = None, tally: Tally | None = None) -> Bytes:
        raise KeyError(read.key)


def _is_served(experiment: Experiment) -> bool:
    storage = experiment.storage
    return isinstance(storage, Served) and (storage.local or experiment.dataset.path is None)


def _origin_storage(experiment: Experiment) -> Storage:
    return Posix(root=experiment.storage.root) if _is_served(experiment) else experiment.storage


def open_origin(experiment: Experiment) -> Store:
    """Where the data is before any local server gets a copy, with `dataset.path` as typed."""
    dataset, storage = experiment.dataset, experiment.storage
    if experiment.form == "opaque":
        if not isinstance(storage, Posix):
            raise UsageError("Your dataset reads for itself, so leave storage at its default.")
        return storage.open(dataset.path) if dataset.path else _NoStore()
    if (path := dataset.path) is None:
        assert dataset.synthetic is not None
        path = str(kept_folder(dataset.synthetic))
    if _is_served(experiment) and scheme(path) not in (None, "file"):
        raise UsageError(
            f"storage.local=true copies a folder of this machine, and {path} is a URL."
        )
    return _origin_storage(experiment).open(path, experiment.stall_timeout_s)


def exists(link: Progress, store: Store) -> bool:
    """Ask a remote store whether its path names a file, or a folder that holds one."""
    link.begin("listing", waits_for=store.where())
    return store.file_size() is not None or next(store.list(lambda name: False), None) is not None


def select(
    experiment: Experiment, ask: Callable[[Store], bool] | None = None
) -> tuple[Store, Selection]:
    """Like `open_origin`, but a path that ends in a pattern gives the folder above that.

    `ask` runs `exists` for a remote store. Without it, a remote path is taken as typed.
    """
    origin, storage = open_origin(experiment), _origin_storage(experiment)

    def is_there(path: str) -> bool:
        store = storage.open(path, experiment.stall_timeout_s)
        if local := store.local_path(""):
            return os.path.lexists(local)
        return ask is None or ask(store)

    pattern = None
    if experiment.dataset.path and experiment.form != "opaque":
        folder, pattern = patterns.split(experiment.dataset.path, is_there)
        origin = storage.open(folder, experiment.stall_timeout_s)
    return origin, Selection(pattern, experiment.on_error == "skip", storage)


@dataclass(frozen=True)
class Site:
    """The store to measure, and how the data gets into it."""

    store: Store
    origin: Store
    backing: Store | None = None
    room: int = 0
    server: LocalServer | None = None
    selection: Selection = field(default_factory=Selection)

    def where(self) -> str:
        """The store's folder, with the pattern if there is one."""
        pattern = self.selection.pattern
        return self.store.where(pattern.text) if pattern else self.store.where()


def locate(
    experiment: Experiment, servers: Servers, ask: Callable[[Store], bool] | None = None
) -> Site:
    (origin, selection), storage = select(experiment, ask), experiment.storage
    if not (_is_served(experiment) and isinstance(storage, Served)):
        return Site(origin, origin, selection=selection)
    server = serve(servers, storage)
    name = "data-" + hashlib.sha256(ascii(origin.where()).encode()).hexdigest()[:8]
    room = shutil.disk_usage(server.daemon.folder).free // 2  # a cache holds it a second time
    if server.in_memory:
        room = min(room, psutil.virtual_memory().available // 2)
    storage = server.reach(storage)
    storage.check()
    store = storage.open(name, experiment.stall_timeout_s)
    return Site(store, origin, server.backing.open(name), room, server.about, selection)


def ensure_synthetic(link: Progress, synthetic: Synthetic, store: Store) -> int:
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
        return generate(synthetic, store, shown(link, "generating synthetic data"))


class Timings(NamedTuple):
    listing_s: float
    load_s: float | None


def _place(link: Progress, dataset: Dataset, site: Site) -> None:
    if dataset.path is None and dataset.synthetic is not None:
        ensure_synthetic(link, dataset.synthetic, site.origin)
    if site.backing:
        chosen = cast(Store, StoreView(site.origin, link, site.selection, dataset.companions))
        copy(chosen, site.backing, site.store, site.room, shown(link, "copying to the server"))
    site.store.preload()


def stage(link: Progress, dataset: Dataset, site: Site) -> None:
    """For a node that gets its index from another: its own synthetic data and local server."""
    _place(link, dataset, site)
    StoreView(site.store, link).prepare_once()


def make_ready(link: Progress, dataset: Dataset, site: Site, folder: Path) -> Timings:
    """Do all that comes before a first read, and save the index in `folder`."""
    _place(link, dataset, site)
    store = site.store

    listing = StoreView(store, link, site.selection, dataset.companions)
    link.begin("listing", waits_for=store.where())
    start = time.perf_counter()
    index = build_index(dataset, listing)
    listing_s = time.perf_counter() - start - (listing.load_s or 0)
    link.begin("")
    with writing(f"the index into {folder}", TMPDIR_REMEDY):
        index.save(folder)
    listing.prepare_once()
    return Timings(listing_s, listing.load_s)


def refuse_writing_into(
    store: Store, *outputs: Path | None, pattern: patterns.Pattern | None = None
) -> None:
    if not (data := store.local_path("")):
        return
    folder = Path(data).resolve()
    for output in filter(None, outputs):
        if not output.resolve().is_relative_to(folder):
            continue
        if pattern is None or pattern.matches(str(output.resolve().relative_to(folder))):
            raise UsageError(
                f"{output} lies inside the dataset {data}, and dlexp never writes into one. "
                "Run from another folder."
            )
