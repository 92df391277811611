"""A lock between processes, whose waiters can tell a slow holder from a stalled one.

The holder writes a progress counter to a file beside the lock. A waiter keeps waiting as long as
that file changes, and fails once it has not changed for the time limit.
"""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from dlexp.errors import StallError
from dlexp.runtime import heartbeat
from dlexp.runtime.patience import STALL_TIMEOUT_S

logger = logging.getLogger("dlexp")

_SLICE_S = 0.25
_SAY_AFTER_S = 2
_KEEPING = os.O_WRONLY | os.O_CREAT

_limit_s: ContextVar[float] = ContextVar("limit_s", default=STALL_TIMEOUT_S)


@contextmanager
def limited_to(stall_timeout_s: float) -> Iterator[None]:
    """Set the time limit of every `held` that this thread enters within the block."""
    token = _limit_s.set(stall_timeout_s)
    try:
        yield
    finally:
        _limit_s.reset(token)


@contextmanager
def held(path: Path, what: str) -> Iterator[None]:
    """Hold a lock for the block, and show this process's heartbeat to those who wait for it.

    Args:
        path: The lock file. Its folder must exist.
        what: What the lock protects, for messages.

    Raises:
        StallError: Another process holds the lock and makes no progress.
        OSError: The lock file cannot be made.

    Example:
        with held(Path("train.manifest.lock"), "the manifest train.manifest"):
            ...
    """
    lock, report = FileLock(path), Path(f"{path}.progress")
    _acquire(lock, report, what)
    stop = threading.Event()
    reporter = threading.Thread(target=_report, args=(report, stop), name="dlexp-lock", daemon=True)
    try:
        reporter.start()
        yield
    finally:
        stop.set()
        if reporter.is_alive():
            reporter.join()
        with suppress(OSError):
            report.unlink()
        lock.release()


def _acquire(lock: BaseFileLock, report: Path, what: str) -> None:
    """Wait for the lock, or raise `StallError` if its holder makes no progress.

    The wait is counted in short slices and not by the clock, so that suspended time is left out.
    """
    limit_s, seen, still_s = _limit_s.get(), "", 0.0
    for slices in count(1):
        with suppress(Timeout):
            lock.acquire(timeout=_SLICE_S)
            return
        heartbeat.beat()  # hold the watchdog off: this wait has its own limit and message
        still_s += _SLICE_S
        with suppress(OSError):
            if (latest := report.read_text()) and latest != seen:
                seen, still_s = latest, 0
        holder = seen.partition("\n")[0] or "another process"
        if slices * _SLICE_S % 60 == _SAY_AFTER_S:
            logger.warning(f"Waiting for {holder}, which is working on {what}.")
        if still_s >= limit_s:
            raise StallError(
                f"No progress for {limit_s:.3g} s while waiting for {holder}, which holds the lock "
                f"of {what}. If that is suspended, resume or end it. If it is only slow, raise "
                "stall_timeout_s."
            )


def _report(report: Path, stop: threading.Event) -> None:
    """Write who holds the lock, and rewrite the file whenever this process has made progress."""
    holder, written = f"process {os.getpid()} on {socket.gethostname()}", None
    while True:
        if (beats := heartbeat.count()) != written:
            written = beats
            # The file is closed each time, because only then does NFS show the change to other
            # machines. It is never truncated, so that a waiter never finds it empty.
            with suppress(OSError), open(os.open(report, _KEEPING, 0o666), "w") as file:
                file.write(f"{holder}\n{beats}")
        if stop.wait(_SLICE_S):
            return
