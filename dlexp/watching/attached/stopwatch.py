"""Charge one thread's time to named steps, as CPU time and blocked time."""

from __future__ import annotations

from time import perf_counter, thread_time
from typing import NamedTuple

from .blocking import BlockedTime


class Name(NamedTuple):
    """The label that a stretch of time is charged to."""

    kind: str
    """One of read, decode, transform, dataset, collate and hand-over."""
    text: str


class Stopwatch:
    """Runs from its creation until `stop`, and charges the time to the current name."""

    def __init__(self, name: Name) -> None:
        self.name = name
        self.seconds: dict[Name, list[float]] = {}
        """The CPU time and the blocked time of each name."""
        self.own_s = 0.0
        """The CPU time that the stopwatch itself has taken."""
        self._blocked = BlockedTime()
        self._wall, self._cpu = perf_counter(), thread_time()

    def switch(self, name: Name) -> Name:
        """Charge the time so far to the current name, make `name` current, and return the other."""
        cpu, wall = thread_time(), perf_counter()
        used = cpu - self._cpu
        totals = self.seconds.setdefault(self.name, [0, 0])
        totals[0] += used
        totals[1] += self._blocked.part_of(wall - self._wall - used)
        before, self.name = self.name, name
        self._wall, self._cpu = perf_counter(), thread_time()
        self.own_s += 2 * (self._cpu - cpu)  # about as much again is spent outside these readings
        return before

    def stop(self) -> None:
        self.switch(self.name)
        self._blocked.close()
