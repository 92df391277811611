"""Say where the time of fetching batches goes, in a worker or in the script's own process.

For some batches, each callable of the Dataset is swapped for one that is timed, and put back
afterwards. Those batches are as many as fit into `BUDGET`. All others run untouched.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import queues
from time import perf_counter, thread_time
from typing import Any

from . import log
from .callables import Slot, slots_of
from .stopwatch import Name, Stopwatch

BUDGET = 0.005
"""Of the time spent fetching."""


class Profile:
    """The fetches of one worker, or of one loader without workers."""

    def __init__(self, loader: str | None) -> None:
        self._file = log.new_file(".costs")
        self._spent_s = 0.0
        self._running: tuple[int, Stopwatch] | None = None
        self._tables: dict[str, dict[Name, list[float]]] = {"first": {}, "later": {}}
        self.totals: dict[str, Any] = {"loader": loader, "process": os.getpid()}
        self.totals |= {"began": perf_counter(), "firsts": 0, "firsts_s": 0, "hand_over_s": 0}
        self.totals |= {"laters": 0, "laters_s": 0, "timed": 0}

    def fetch(self, fetcher: Any, fetch: Callable[[Any, Any], Any], index: Any) -> Any:
        """A first fetch may set up: once in a process, or in each pass of an iterable."""
        totals, iterable = self.totals, hasattr(fetcher, "dataset_iter")
        setup_s = vars(fetcher).pop("_dlexp_setup_s", None)
        first = setup_s is not None or not totals["firsts"]
        timed = first or not totals["timed"] or self._spent_s < BUDGET * totals["laters_s"]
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
        began = thread_time()
        with ExitStack() as undo:
            self._swap(Slot(vars(fetcher), "collate_fn", Name("collate", "collate")), undo)
            try:
                for slot in slots_of(fetcher.dataset):
                    self._swap(slot, undo)
            except Exception as error:  # a Dataset may hold anything
                log.note(f"Some of a Dataset's steps are not timed by name: {error!r}", "warnings")
            swapping_s = thread_time() - began
            watch = Stopwatch(Name("dataset", "__iter__" if iterable else "__getitem__"))
            self._running = threading.get_ident(), watch
            try:
                yield
            finally:
                self._running = None
                watch.stop()
        self._spent_s += 2 * swapping_s + watch.own_s if table == "later" else 0
        for name, (cpu, blocked) in watch.seconds.items():
            totals = self._tables[table].setdefault(name, [0, 0])
            totals[0] += cpu
            totals[1] += blocked

    def _swap(self, slot: Slot, undo: ExitStack) -> None:
        owner, key, name = slot
        if isinstance(owner, (list, dict)):
            timed = self._timed(owner[key], name)
            undo.callback(_put_back, owner, key, timed, owner[key])
            owner[key] = timed
        elif key in vars(owner):
            undo.callback(setattr, owner, key, vars(owner)[key])
            setattr(owner, key, self._timed(getattr(owner, key), name))
        else:
            inherited = getattr(owner, key)
            setattr(owner, key, self._timed(getattr(inherited, "_untimed", inherited), name))
            undo.callback(delattr, owner, key)

    def _timed(self, function: Callable[..., Any], name: Name) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def timed(*arguments: Any, **named: Any) -> Any:
            running = self._running
            if running is None or running[0] != threading.get_ident():
                return function(*arguments, **named)
            outer = running[1].switch(name)
            try:
                return function(*arguments, **named)
            finally:
                running[1].switch(outer)

        timed._untimed = function  # type: ignore[attr-defined]
        if hasattr(function, "__dict__"):  # such as the settings of an object that is a collate_fn
            vars(timed).update({k: v for k, v in vars(function).items() if k != "_untimed"})
        return timed

    def _save(self) -> None:
        tables = {
            table: [[*name, *seconds] for name, seconds in names.items()]
            for table, names in self._tables.items()
        }
        with suppress(OSError):
            log.write(self._file, self.totals | tables)


def _put_back(owner: Any, key: Any, ours: Any, theirs: Any) -> None:
    with suppress(LookupError):
        if owner[key] is ours:  # else the Dataset has changed it meanwhile
            owner[key] = theirs


@functools.cache
def worker_profile(process: int) -> Profile:
    """Return this worker's profile. Its queue's thread pickles and sends: that is the hand-over."""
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
