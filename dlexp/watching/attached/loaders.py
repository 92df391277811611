"""Patch DataLoader, so that each pass and each batch is logged. All types stay as they are."""

from __future__ import annotations

import functools
import itertools
import json
import os
import sys
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from time import perf_counter
from typing import Any

from . import log
from .callables import attributes_of
from .compiling import compiled
from .fetching import Profile, worker_profile
from .pausing import Pause
from .places import place_of
from .rows import count_rows

_SETTINGS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "drop_last")
_numbers = itertools.count()
_profiles: dict[tuple[int, str], Profile] = {}
_pause = Pause()


def patch(module: Any, name: str) -> None:
    """Patch the named loader class. For torch's own, also patch its iterators and fetchers."""
    _wrap(getattr(module, name), "__iter__", _iterate)
    if name == "DataLoader":
        fetch = module._utils.fetch
        _wrap(module.DataLoader, "__init__", _make)
        _wrap(module._BaseDataLoaderIter, "__next__", _next)
        _wrap(module._BaseDataLoaderIter, "_next_index", _next_index)
        _wrap(fetch._IterableDatasetFetcher, "__init__", _set_up)
        _wrap(fetch._IterableDatasetFetcher, "fetch", _fetch)
        _wrap(fetch._MapDatasetFetcher, "fetch", _fetch)


def _wrap(kind: type, name: str, around: Callable[..., Any]) -> None:
    """Replace a method by one that calls `around(original, ...)`."""
    original = getattr(kind, name)

    @functools.wraps(original)  # trainers read the signature
    def method(*arguments: Any, **named: Any) -> Any:
        return around(original, *arguments, **named)

    setattr(kind, name, method)


def _in_worker() -> bool:
    return sys.modules["torch.utils.data._utils.worker"]._worker_info is not None


def _make(original: Any, loader: Any, /, *arguments: Any, **named: Any) -> None:
    original(loader, *arguments, **named)
    with suppress(Exception):  # `_iterate` tries again, and reports the failure
        place_of(loader)


def _iterate(original: Any, loader: Any) -> Any:
    if _in_worker() or _pause.active:
        return original(loader)
    if (kept := vars(loader).get("_iterator")) is not None:
        vars(kept).pop("_dlexp_sizes", None)
    compiling = log.options().get("compile")
    with compiled(loader.dataset) if compiling else nullcontext(False) as is_compiled:
        began = perf_counter()
        iterator = original(loader)
        ready = perf_counter()
    try:
        if attributes := attributes_of(iterator):  # a subclass's own iterator may have none
            attributes["_dlexp_pass"] = _Pass(loader, iterator, began, ready, is_compiled)
    except Exception as error:  # the training matters more than its figures
        log.note(f"A {type(loader).__name__} could not be watched: {error!r}", "warnings")
    return iterator


class _Pass:
    """One pass over a loader. Creating it logs the loader's place and settings."""

    def __init__(
        self, loader: Any, iterator: Any, began: float, ready: float, is_compiled: bool
    ) -> None:
        torch, place = sys.modules["torch"], place_of(loader)
        place.used, self.number = True, next(_numbers)
        self.is_compiled = is_compiled
        identity = place.calls, place.sibling, torch.is_grad_enabled()
        key = f"{zlib.crc32(ascii(identity).encode()):08x}"
        self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        if (os.getpid(), key) not in _profiles:
            _profiles[os.getpid(), key] = Profile(key)
        if fetcher := vars(iterator).get("_dataset_fetcher"):
            fetcher._dlexp_profile = _profiles[os.getpid(), key]
            fetcher._dlexp_compile = is_compiled
        settings = {name: getattr(loader, name) for name in _SETTINGS}
        settings |= {"batch_size": self.batch_size, "iterable": self.iterable}
        settings |= {"dataset": type(loader.dataset).__name__, "compiled": is_compiled}
        workers = vars(iterator).get("_workers", ())
        settings["start_method"] = _start_method(workers[0]) if workers else None
        event = {"pass": self.number, "loader": key, "where": place.calls[0], "rank": _rank(torch)}
        event |= {"began": began, "ready": ready, "gradients": identity[2], "settings": settings}
        event |= {"workers": [worker.pid for worker in workers], "process": os.getpid()}
        event["cuda"] = "torch.cuda" in sys.modules and torch.cuda.is_initialized()
        log.append(json.dumps(event, default=str))
        self.for_explain = _pause.watcher(loader, event) if log.options().get("explain") else None

    def rows(self, iterator: Any, batch: Any) -> int:
        """Return the number of samples in the batch, from its indices if they are known."""
        if not self.iterable and (sizes := vars(iterator).get("_dlexp_sizes")):
            return int(sizes.popleft())
        try:
            counted = count_rows(batch)
        except Exception:  # it may hold anything
            counted = None
        return int(min(filter(None, (counted, self.batch_size)), default=1))


def _rank(torch: Any) -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    return int(rank) if (rank := os.environ.get("RANK", "")).isdigit() else 0


def _start_method(process: Any) -> str:
    return str(process._start_method or sys.modules["multiprocessing"].get_start_method())


def _next_index(original: Any, iterator: Any) -> Any:
    index = original(iterator)
    if iterator._auto_collation and not iterator._dataset_kind and hasattr(index, "__len__"):
        vars(iterator).setdefault("_dlexp_sizes", deque()).append(len(index))
    return index


def _next(original: Any, iterator: Any) -> Any:
    """Log when each batch was requested, when it arrived, and its rows. The end has 0 rows."""
    watched: _Pass | None = vars(iterator).get("_dlexp_pass")
    if watched is None:
        return original(iterator)
    if watched.for_explain:
        watched.for_explain.ask(iterator)
    asked = perf_counter()
    try:
        batch = original(iterator)
    except StopIteration:
        log.append(f"[{watched.number},{asked:.6f},{perf_counter():.6f},0]")
        if watched.for_explain:
            watched.for_explain.end(iterator)
        raise
    arrived = perf_counter()
    log.append(f"[{watched.number},{asked:.6f},{arrived:.6f},{watched.rows(iterator, batch)}]")
    if watched.for_explain:
        watched.for_explain.arrive()
    return batch


def _set_up(original: Any, fetcher: Any, /, *arguments: Any, **named: Any) -> None:
    began = perf_counter()
    original(fetcher, *arguments, **named)
    fetcher._dlexp_setup_s = perf_counter() - began


def _fetch(original: Any, fetcher: Any, index: Any) -> Any:
    if profile := vars(fetcher).get("_dlexp_profile"):
        with compiled(fetcher.dataset) if fetcher._dlexp_compile else nullcontext():
            return profile.fetch(fetcher, original, index)
    if (
        _in_worker()
        and sys.modules["torch"].utils.data.get_worker_info().dataset is fetcher.dataset
    ):
        return worker_profile(os.getpid()).fetch(fetcher, original, index)
    return original(fetcher, index)
