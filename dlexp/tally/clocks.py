"""Read the calling thread's CPU clock."""

import ctypes
from time import CLOCK_THREAD_CPUTIME_ID

_clock_gettime, _Timespec = ctypes.CDLL(None).clock_gettime, ctypes.c_long * 2


def thread_time_without_the_gil() -> float:
    """Return this thread's CPU time in seconds, with the GIL released during the system call.

    Reading this clock makes Linux notice that the thread's time slice is over, and preempt it at
    once. If the thread held the GIL at that moment, every other thread would stop too.
    """
    _clock_gettime(CLOCK_THREAD_CPUTIME_ID, now := _Timespec())
    return float(now[0] + now[1] / 1e9)
