"""Read the calling thread's CPU clock and scheduler statistics."""

import ctypes
import os
import resource
from time import CLOCK_THREAD_CPUTIME_ID

_clock_gettime, _Timespec = ctypes.CDLL(None).clock_gettime, ctypes.c_long * 2


def thread_time_without_the_gil() -> float:
    """Return this thread's CPU time in seconds, with the GIL released during the system call.

    Reading this clock makes Linux notice that the thread's time slice is over, and preempt it at
    once. If the thread held the GIL at that moment, every other thread would stop too.
    """
    _clock_gettime(CLOCK_THREAD_CPUTIME_ID, now := _Timespec())
    return float(now[0] + now[1] / 1e9)


def scheduler_statistics() -> tuple[int, float] | None:
    """Return this thread's voluntary context switches, and its seconds in the CPU run queue.

    Return None where /proc does not report them, which is everywhere but on Linux.
    """
    try:
        fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return None
    try:
        queued_ns = int(os.read(fd, 100).split()[1])
    finally:
        os.close(fd)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, queued_ns / 1e9
