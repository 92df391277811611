"""End a process with all its descendants."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from dlexp.processes import forkserver

_GRACE_S = 2.0


def family(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants, or nothing if the process is gone."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def end_groups(processes: Sequence["subprocess.Popen[bytes] | forkserver.Forked"]) -> None:
    """End processes that each lead their own session, and all their descendants.

    Each gets SIGTERM, and SIGKILL two seconds later if it is still there.
    """
    leaders = {process.pid for process in processes}
    members = {member.pid: member for pid in leaders for member in family(pid)}
    for member in psutil.process_iter():  # orphans are no descendants, but are still in the group
        with suppress(OSError):
            if os.getpgid(member.pid) in leaders:
                members[member.pid] = member
    for number in (signal.SIGTERM, signal.SIGKILL):
        for member in members.values():
            with suppress(psutil.Error):
                member.send_signal(number)
        deadline = time.monotonic() + _GRACE_S
        while any(map(is_alive, members.values())) and time.monotonic() < deadline:
            time.sleep(0.01)
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            # This ends any process that was forked meanwhile.
            os.killpg(process.pid, signal.SIGKILL)
        process.poll()
    # Torch gives a shared segment a name for a moment. A kill in that moment leaves the file
    # behind.
    for pid in members:
        for segment in Path("/dev/shm").glob(f"torch_{pid}_*"):
            segment.unlink(missing_ok=True)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
