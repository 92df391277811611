"""The CPU time of a whole process tree, and of the CPUs that it may run on."""

import os
import resource
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from dlexp.processes.groups import family


class CpuTimes(NamedTuple):
    """Seconds so far: of our tree, and of the CPUs that we may run on."""

    ours: float
    busy: float
    idle: float
    each: dict[int, float]
    """Of each live descendant."""
    reaped: float
    """Of those that have ended."""
    stolen: float = 0
    """The part of `busy` in which the hypervisor ran other machines."""

    @classmethod
    def now(cls) -> "CpuTimes":
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        each, reaped = {}, ended.ru_utime + ended.ru_stime
        for child in family(os.getpid())[1:]:
            with suppress(psutil.Error):
                times = child.cpu_times()
                each[child.pid], reaped = sum(times[:2]), reaped + sum(times[2:4])
        cpus = psutil.cpu_times(percpu=True)
        if sys.platform == "linux" and max(allowed := os.sched_getaffinity(0)) < len(cpus):
            cpus = [cpus[i] for i in allowed]
        return cls(
            time.process_time() + reaped + sum(each.values()),
            sum(cpu.user + cpu.nice + cpu.system + getattr(cpu, "steal", 0) for cpu in cpus),
            sum(cpu.idle + getattr(cpu, "iowait", 0) for cpu in cpus),
            each,
            reaped,
            sum(getattr(cpu, "steal", 0) for cpu in cpus),
        )

    def since(self, before: "CpuTimes") -> float | None:
        """Unknown if a process ended whose parent did not collect its time, as Ray's does not."""
        gone = sum(seconds for pid, seconds in before.each.items() if pid not in self.each)
        return self.ours - before.ours if self.reaped - before.reaped >= gone - 0.05 else None
