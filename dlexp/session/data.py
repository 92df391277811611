"""Find an experiment's data, make it or serve it where that is asked for, and list it."""

import hashlib
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import psutil
from filelock import FileLock

from dlexp.contracts import Allocate, Bytes, Dataset, Experiment, Read, Served, Store, Synthetic
from dlexp.demo.copy import copy
from dlexp.demo.generate import generate, kept_folder
from dlexp.demo.servers import Servers, serve
from dlexp.errors import UsageError, writing
from dlexp.results.schema import LocalServer
from dlexp.scratch import TMPDIR_REMEDY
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


def open_origin(experiment: Experiment) -> Store:
    """Where the data is before any local server gets a copy."""
    dataset, storage = experiment.dataset, experiment.storage
    if experiment.form == "opaque":
        if not isinstance(storage, Posix):
            raise UsageError("Your dataset reads for itself, so leave storage at its default.")
        return storage.open(dataset.path) if dataset.path else _NoStore()
    if (path := dataset.path) is None:
        assert dataset.synthetic is not None
        path = str(kept_folder(dataset.synthetic))
    if not _is_served(experiment):
        return storage.open(path, experiment.stall_timeout_s)
    if scheme(path) not in (None, "file"):
        raise UsageError(
            f"storage.local=true copies a folder of this machine, and {path} is a URL."
        )
    return Posix(root=storage.root).open(path)


@dataclass(frozen=True)
class Site:
    """The store to measure, and how the data gets into it."""

    store: Store
    origin: Store
    backing: Store | None = None
    room: int = 0
    server: LocalServer | None = None


def locate(experiment: Experiment, servers: Servers) -> Site:
    origin, storage = open_origin(experiment), experiment.storage
    if not (_is_served(experiment) and isinstance(storage, Served)):
        return Site(origin, origin)
    server = serve(servers, storage)
    name = "data-" + hashlib.sha256(ascii(origin.where()).encode()).hexdigest()[:8]
    room = shutil.disk_usage(server.daemon.folder).free // 2  # a cache holds it a second time
    if server.in_memory:
        room = min(room, psutil.virtual_memory().available // 2)
    storage = server.reach(storage)
    storage.check()
    store = storage.open(name, experiment.stall_timeout_s)
    return Site(store, origin, server.backing.open(name), room, server.about)


class Progress(Protocol):
    """The part of a child's `Link` that these steps use."""

    progress: Any

    def begin(self, name: str, total: int = 0, waits_for: str = "") -> None: ...


def shown(link: Progress, name: str) -> Callable[[int, int], None]:
    def progress(done: int, total: int) -> None:
        if not done:
            link.begin(name, total)
        link.progress[0] = done

    return progress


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
        copy(site.origin, site.backing, site.store, site.room, shown(link, "copying to the server"))
    site.store.preload()


def stage(link: Progress, dataset: Dataset, site: Site) -> None:
    """For a node that gets its index from another: its own synthetic data and local server."""
    _place(link, dataset, site)
    _Listing(site.store, link).prepare_once()


def make_ready(link: Progress, dataset: Dataset, site: Site, folder: Path) -> Timings:
    """Do all that comes before a first read, and save the index in `folder`."""
    _place(link, dataset, site)
    store = site.store

    listing = _Listing(store, link)
    link.begin("listing", waits_for=store.where())
    start = time.perf_counter()
    index = dataset.index(cast(Store, listing))
    listing_s = time.perf_counter() - start - (listing.load_s or 0)
    link.begin("")
    with writing(f"the index into {folder}", TMPDIR_REMEDY):
        index.save(folder)
    listing.prepare_once()
    return Timings(listing_s, listing.load_s)


@dataclass
class _Listing:
    """A store while it is indexed. That shows as progress, so that one that hangs is noticed."""

    store: Store
    link: Progress
    load_s: float | None = None
    _files: int = 0
    _prepared: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def list(self, ignore: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        for entry in self.store.list(ignore):
            self._files += 1
            self.link.progress[0] += 1
            yield entry

    def read(self, read: Read, into: memoryview | None = None, tally: Tally | None = None) -> Bytes:
        """Some formats are indexed from their content."""
        self.prepare_once()
        self.link.progress[0] += 1
        return self.store.read(read, into, tally)

    def read_whole(self, key: str, memory: Allocate, tally: Tally) -> Bytes:
        self.prepare_once()
        self.link.progress[0] += 1
        return self.store.read_whole(key, memory, tally)

    def prepare_once(self) -> None:
        with self._lock:
            if not self._prepared:
                show, start = shown(self.link, "loading the store's cache"), time.perf_counter()
                if self.store.prepare(lambda done: show(done, self._files)):
                    self.load_s = time.perf_counter() - start
                self._prepared = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.store, name)


def refuse_writing_into(store: Store, *outputs: Path | None) -> None:
    data = store.local_path("")
    for output in filter(None, outputs):
        if data and output.resolve().is_relative_to(Path(data).resolve()):
            raise UsageError(
                f"{output} lies inside the dataset {data}, and dlexp never writes into one. "
                "Run from another folder."
            )
