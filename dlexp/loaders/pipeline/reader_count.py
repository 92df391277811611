"""How many reads run at once: as many as hide the store's latency, and no more than help."""

import os
import threading
from contextlib import suppress
from time import perf_counter

_BUSY = 0.6  # of the readers, on average, from which on they are taken to be the limit
_MANY = 128
_GAIN = 1.25  # that a doubling must bring for another to follow


class ReaderCount:
    """It doubles while most readers are busy, and the last doubling paid. Any thread may call it.

    By Little's law, the time spent in reads over the time that has passed is how many were busy.
    It lasts from epoch to epoch.
    """

    def __init__(self, least: int, most: int) -> None:
        self.now, self._most = least, most
        self._lock = threading.Lock()
        self._rate_before = 0.0
        self.begin()

    def begin(self) -> None:
        """Start a measurement. The time between epochs must not count."""
        self._began, self._reads, self._busy_s = perf_counter(), 0, 0.0

    def set_up_thread(self) -> None:
        """A reader calls this as it starts. Hundreds that each preempt a decoder would slow it."""
        if self.now >= _MANY and hasattr(os, "SCHED_BATCH"):
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # this thread alone

    def after_reading(self, seconds: float) -> None:
        if self.now >= self._most:
            return
        with self._lock:
            self._reads += 1
            self._busy_s += seconds
            if self._reads < 2 * self.now:
                return
            passed = perf_counter() - self._began
            rate = self._reads / passed
            if self._busy_s > _BUSY * self.now * passed and rate > _GAIN * self._rate_before:
                self.now, self._rate_before = min(2 * self.now, self._most), rate
            self.begin()
