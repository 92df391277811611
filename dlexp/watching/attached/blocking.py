"""Tell the time that a thread was blocked from the time that it queued for a CPU.

A watched script and dlexp's own loaders both use this, so that "blocked" means the same in both.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import BuiltinImporter, PathFinder
from importlib.util import module_from_spec
from typing import Any


def _standard_module(name: str) -> Any:
    """Load a C module of the standard library privately. A script may have its own of that name."""
    folders = [entry for entry in sys.path if str(entry).endswith("lib-dynload")]
    spec = BuiltinImporter.find_spec(name) or PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_resource = _standard_module("resource")
_THREAD = getattr(_resource, "RUSAGE_THREAD", None)


class BlockedTime:
    """Follows the scheduler's statistics of the thread that made it.

    On a busy machine, code that only computes is off the CPU for much of its time. That must not
    look like I/O. Only Linux has these statistics. Elsewhere, all time off the CPU counts.
    """

    def __init__(self) -> None:
        self._statistics: int | None = None
        if _THREAD is not None:
            with suppress(OSError):
                self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._switches: tuple[int, int] = (-1, -1)
        """The numbers of times that the thread has gone to sleep and that it has been preempted."""
        self._queued_s = 0.0
        self.part_of(0)

    def part_of(self, off_cpu_s: float) -> float:
        """Return the blocked part of `off_cpu_s`, the time off the CPU since the last call."""
        if self._statistics is None:
            return max(off_cpu_s, 0)
        usage = _resource.getrusage(_THREAD)
        switches = usage.ru_nvcsw, usage.ru_nivcsw
        if switches == self._switches:
            return 0
        queued_s = int(os.pread(self._statistics, 100, 0).split()[1]) / 1e9
        slept, blocked_s = switches[0] > self._switches[0], off_cpu_s - (queued_s - self._queued_s)
        self._switches, self._queued_s = switches, queued_s
        return max(blocked_s, 0) if slept else 0

    def close(self) -> None:
        if self._statistics is not None:
            os.close(self._statistics)
