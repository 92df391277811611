"""Say where the time of fetching batches goes, in a worker or in the script's own process.

For some batches, the Dataset's functions are timed through `hooks`. Those batches are as many as
fit into `BUDGET`. All others run untouched.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import queues
from time import perf_counter, thread_time
from typing import Any

from . import log
from .callables import targets_of
from .hooks import Hooks
from .stopwatch import Name, Stopwatch

BUDGET = 0.005
"""The share of the time spent fetching that timing it may add."""
_hooks = Hooks()


class Profile:
    """Times the fetches of one worker, or of one loader without workers."""

    def __init__(self, loader: str | None) -> None:
        self._file = log.new_file(".costs")
        self._spent_s = 0.0
        self._tables: dict[str, dict[Name, list[float]]] = {"first": {}, "later": {}}
        self.totals: dict[str, Any] = {"loader": loader, "process": os.getpid()}
        self.totals |= {"began": perf_counter(), "firsts": 0, "firsts_s": 0, "hand_over_s": 0}
        self.totals |= {"laters": 0, "laters_s": 0, "timed": 0}

    def fetch(self, fetcher: Any, fetch: Callable[[Any, Any], Any], index: Any) -> Any:
        """Fetch one batch, and time its steps if the budget allows.

        First fetches are counted apart, because they may include set-up. A process has one, and an
        IterableDataset has one in each pass.
        """
        totals, iterable = self.totals, hasattr(fetcher, "dataset_iter")
        setup_s = vars(fetcher).pop("_dlexp_setup_s", None)
        first = setup_s is not None or not totals["firsts"]
        is_due = not totals["timed"] or self._spent_s < BUDGET * totals["laters_s"]
        timed = first or (is_due and _hooks.thread is None)
        began = perf_counter()
        if timed:
            with self._timing(fetcher, "first" if first else "later", iterable):
                batch = fetch(fetcher, index)
        else:
            batch = fetch(fetcher, index)
        ended, which = perf_counter(), "firsts" if first else "laters"
        totals[which] += 1
        totals[f"{which}_s"] += ended - began + (setup_s or 0)
        if timed:
            totals["timed"] += not first
            self._save()
            self._spent_s += 0 if first else perf_counter() - ended
        return batch

    @contextmanager
    def _timing(self, fetcher: Any, table: str, iterable: bool) -> Iterator[None]:
        """Charge the block's time to names. Steps are named only while no other batch is timed."""
        began, has_hooks = thread_time(), _hooks.acquire()
        try:
            if has_hooks:
                _add_hooks(fetcher)
            hooking_s = thread_time() - began
            watch = Stopwatch(Name("dataset", "__iter__" if iterable else "__getitem__"))
            if has_hooks:
                _hooks.stopwatch = watch
            try:
                yield
            finally:
                watch.stop()
        finally:
            if has_hooks:
                _hooks.release()
        self._spent_s += 2 * hooking_s + watch.own_s if table == "later" else 0
        for name, (cpu, blocked) in watch.seconds.items():
            totals = self._tables[table].setdefault(name, [0, 0])
            totals[0] += cpu
            totals[1] += blocked

    def _save(self) -> None:
        tables = {
            table: [[*name, *seconds] for name, seconds in names.items()]
            for table, names in self._tables.items()
        }
        with suppress(OSError):
            log.write(self._file, self.totals | tables)


def _add_hooks(fetcher: Any) -> None:
    try:
        for target in targets_of(fetcher.dataset, fetcher.collate_fn):
            _hooks.add(target)
    except Exception as error:  # a Dataset may hold anything
        log.note(f"Some of a Dataset's steps are not timed by name: {error!r}", "warnings")


@functools.cache
def worker_profile(process: int) -> Profile:
    """Return this worker's profile. The CPU time of its queue's thread counts as the hand-over."""
    profile, pickler = Profile(None), queues._ForkingPickler  # type: ignore[attr-defined]

    class Timed(pickler):  # type: ignore[valid-type,misc]
        @classmethod
        def dumps(cls, *arguments: Any) -> Any:
            data = pickler.dumps(*arguments)
            if threading.current_thread().name == "QueueFeederThread":
                profile.totals["hand_over_s"] = thread_time()
            return data

    queues._ForkingPickler = Timed  # type: ignore[attr-defined]
    return profile
