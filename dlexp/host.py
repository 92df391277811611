"""Facts about this machine."""

import math
import os
from contextlib import suppress
from pathlib import Path
from time import perf_counter, sleep

import platformdirs


def usable_cpus() -> int:
    """The CPUs that this process may use, given its affinity and its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, math.ceil(min([count, *_cgroup_quotas()])))


def auto_workers(ranks: int = 1, cpus: int | None = None) -> int:
    """What `loader.workers=auto` gives each of the ranks that share the CPUs."""
    return max(1, min((cpus or usable_cpus()) // ranks, 16))


def _cgroup_quotas() -> list[float]:
    root = Path("/sys/fs/cgroup")
    quotas = []
    with suppress(OSError, ValueError):  # version 1
        quota = int((root / "cpu/cpu.cfs_quota_us").read_text())
        if quota > 0:
            quotas.append(quota / int((root / "cpu/cpu.cfs_period_us").read_text()))
    own = Path()
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip())
    for group in (own, *own.parents):  # version 2: every ancestor can set a limit
        with suppress(OSError, ValueError):
            limit, period = (root / group / "cpu.max").read_text().split()
            quotas.append(int(limit) / int(period))
    return quotas


def timer_slack_s() -> float:
    """How late a sleep usually ends when nothing else wants the GIL: two in three are no later."""
    late = []
    for _ in range(24):
        start = perf_counter()
        sleep(0.0005)
        late.append(perf_counter() - start - 0.0005)
    return max(sorted(late)[15], 0)


def cache_dir() -> Path:
    """Where synthetic data is kept."""
    return Path(os.environ.get("DLEXP_CACHE_DIR") or platformdirs.user_cache_dir("dlexp"))
