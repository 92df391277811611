"""Raise the number of concurrent reads until they hide the store's latency."""

import os
import threading
from contextlib import suppress
from time import perf_counter

_BUSY = 0.6  # the readers are taken to be the limit if this share of them is busy on average
_MANY = 128
_GAIN = 1.25  # the gain in rate that a doubling must bring for another to follow


class ReaderCount:
    """The number of reader threads, which doubles while most are busy and doubling still helps.

    By Little's law, the time spent in reads divided by the elapsed time is the number of busy
    readers. The count carries over from epoch to epoch. Any thread may call the methods.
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
        """Keep a new reader from preempting decoders, which hundreds of readers would slow."""
        if self.now >= _MANY and hasattr(os, "SCHED_BATCH"):
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # this thread alone

    def after_reading(self, seconds: float) -> None:
        """Count one finished read, and double the readers if the measurement calls for it."""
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
