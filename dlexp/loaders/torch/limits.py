"""Check that a DataLoader's workers have enough shared memory and open files, before they start."""

import resource
import shutil
from pathlib import Path

from dlexp.errors import UsageError
from dlexp.runtime import process_state

_SHM = Path("/dev/shm")


def check_shared_memory(batch_bytes: int, in_flight: int) -> None:
    """Raise `UsageError` if /dev/shm cannot hold the batches that are in flight."""
    if not _SHM.is_dir():
        return
    # The consumer holds one batch while it receives the next, and that one's place is refilled.
    needed, free = batch_bytes * (in_flight + 2), shutil.disk_usage(_SHM).free
    if needed > free:
        raise UsageError(
            f"DataLoader workers need up to {needed / 1e6:.0f} MB of shared memory, and {_SHM} has "
            f"{free / 1e6:.0f} MB free. Lower loader.workers, loader.prefetch or "
            "loader.batch_size, enlarge it (Docker: --shm-size), or use loader=pipeline."
        )


def check_open_files(workers: int, in_flight: int) -> None:
    """Raise the soft limit on open files if the workers' pipes and batches need more."""
    needed = 64 + 5 * workers + 2 * in_flight
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise UsageError(
            f"DataLoader workers need about {needed} open files, and the limit is {hard}. "
            "Lower loader.workers or loader.prefetch, or raise `ulimit -n`."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    process_state.undo_later(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard)))
