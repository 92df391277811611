"""Charge one thread's time to names, as CPU time and blocked time."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import BuiltinImporter, PathFinder
from importlib.util import module_from_spec
from time import perf_counter, thread_time
from typing import Any, NamedTuple


def _standard_module(name: str) -> Any:
    """Load a C module of the standard library privately. A script may have its own of that name."""
    folders = [entry for entry in sys.path if str(entry).endswith("lib-dynload")]
    spec = BuiltinImporter.find_spec(name) or PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


resource = _standard_module("resource")
_THREAD = getattr(resource, "RUSAGE_THREAD", None)


class Name(NamedTuple):
    kind: str
    """read, decode, transform, dataset, collate or hand-over."""
    text: str


class Stopwatch:
    """Time spent queueing for a CPU is neither kind, so a busy machine does not look like I/O."""

    def __init__(self, name: Name) -> None:
        self.name = name
        self.seconds: dict[Name, list[float]] = {}
        """CPU, and blocked."""
        self.own_s = 0.0
        """What the stopwatch itself took."""
        self._schedule: int | None = None
        with suppress(OSError):  # Linux only
            self._schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._switches, self._queued = self._context_switches(), self._queued_s()
        self._wall, self._cpu = perf_counter(), thread_time()

    def _context_switches(self) -> tuple[int, int] | None:
        if _THREAD is None or self._schedule is None:
            return None
        usage = resource.getrusage(_THREAD)
        return usage.ru_nvcsw, usage.ru_nivcsw

    def _queued_s(self) -> float:
        if self._schedule is None:
            return 0
        return int(os.pread(self._schedule, 100, 0).split()[1]) / 1e9

    def switch(self, name: Name) -> Name:
        """Charge the time so far, go on under `name`, and return the name before."""
        cpu, wall, switches = thread_time(), perf_counter(), self._context_switches()
        used, blocked = cpu - self._cpu, wall - self._wall - (cpu - self._cpu)
        if switches and self._switches:
            queued = self._queued if switches == self._switches else self._queued_s()
            slept = switches[0] > self._switches[0]
            blocked = blocked - (queued - self._queued) if slept else 0
            self._switches, self._queued = switches, queued
        totals = self.seconds.setdefault(self.name, [0, 0])
        totals[0] += used
        totals[1] += max(blocked, 0)
        before, self.name = self.name, name
        self._wall, self._cpu = perf_counter(), thread_time()
        self.own_s += 2 * (self._cpu - cpu)  # as much again lies outside these readings
        return before

    def stop(self) -> None:
        self.switch(self.name)
        if self._schedule is not None:
            os.close(self._schedule)
