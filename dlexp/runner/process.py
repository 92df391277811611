"""Run a function in a fresh process, watch it, and leave nothing of it behind."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from dlexp.errors import DlexpError, StallError, UsageError
from dlexp.runner.child import Activity, Raised, Returned, Sync, counter
from dlexp.runner.resources import PeakMemory, family

_TICK_S = 0.1
_DRAW_S = 0.5
_GRACE_S = 2.0
# Not multiprocessing's spawn, which would run the user's script again.
_BOOT = (
    "import json, sys; sys.path[:], *args = json.loads(sys.argv.pop()); "
    "from dlexp.runner.child import main; main(*args)"
)


class ChildError(DlexpError):
    """An error that was not foreseen. Its traceback is worth keeping."""

    def __init__(self, message: str, traceback: str) -> None:
        super().__init__(message)
        self.traceback = traceback


@dataclass
class Supervisor:
    show: Callable[[str, int, int], None]
    """Draws an activity, its count and its total."""
    check_interrupt: Callable[[], None]
    receive: Callable[[Any], None] = lambda message: None
    stall_timeout_s: float | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    peak_memory_bytes: int | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(link, *arguments)`, or raise its error."""
        with (
            tempfile.TemporaryDirectory(prefix="dlexp-", ignore_cleanup_errors=True) as folder,
            _child(folder, self.env) as (process, connection),
        ):
            memory = PeakMemory(process.pid)
            try:
                connection.send_bytes(pickle.dumps((function, arguments)))
                return self._watch(process, connection, Path(folder, "progress"), memory)
            except (EOFError, ConnectionError):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_S)
                raise _died(process.returncode) from None
            finally:
                self.peak_memory_bytes = memory.bytes

    def _watch(
        self,
        process: "subprocess.Popen[bytes]",
        connection: Connection,
        file: Path,
        memory: PeakMemory,
    ) -> Any:
        progress = counter(file)
        activity, count = Activity(""), 0
        moved = drawn = time.monotonic()
        while True:
            self.check_interrupt()
            if connection.poll(_TICK_S):
                message = connection.recv()
                moved, drawn = time.monotonic(), 0
                match message:
                    case Returned(value):
                        return value
                    case Raised(text, False, str() as trace):
                        raise ChildError(text, trace)
                    case Raised(text, usage):
                        raise (UsageError if usage else DlexpError)(text)
                    case Activity():
                        activity = message
                    case Sync():
                        memory.sample()
                        connection.send(None)
                        drawn = moved
                    case _:
                        self.receive(message)
            elif process.poll() is not None:  # its workers may hold the pipe open
                raise _died(process.returncode)
            elif activity.timed:
                memory.sample_if_due()
            now = time.monotonic()
            if progress[0] != count:
                count, moved = progress[0], now
            if activity.name and now - drawn >= _DRAW_S:
                self.show(activity.name, count, activity.total)
                drawn = now
            # Loaders time out first and name the key. This is for those that cannot.
            limit = self.stall_timeout_s
            if activity.waits_for and limit and now - moved > limit + 2 * _GRACE_S:
                place = f"{count} {'samples' if activity.timed else 'files'} into {activity.name}"
                raise StallError.after(limit, f"{activity.waits_for}, {place}")


def _died(status: int | None) -> DlexpError:
    if status is None or status >= 0:
        return DlexpError(f"The measuring process ended without a result (exit status {status}).")
    hint = " The system does that when memory runs out." if -status == signal.SIGKILL else ""
    return DlexpError(f"The measuring process was killed by {signal.Signals(-status).name}.{hint}")


@contextmanager
def _child(
    folder: str, env: Mapping[str, str]
) -> Iterator[tuple["subprocess.Popen[bytes]", Connection]]:
    Path(folder, "progress").write_bytes(bytes(8))
    ours, theirs = Pipe()
    their_lifeline, lifeline = Pipe(duplex=False)
    fds = [theirs.fileno(), their_lifeline.fileno()]
    with ours, lifeline:
        with theirs, their_lifeline:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _BOOT,
                    json.dumps([[*map(str, sys.path)], folder, *fds]),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env={**os.environ, "TMPDIR": folder, **env},  # killed workers leave temporary files
                start_new_session=True,  # Ctrl-C reaches only us, and one signal ends all of them
            )
        try:
            yield process, ours
        finally:
            end_group(process)


def end_group(process: "subprocess.Popen[bytes]") -> None:
    """End a process that leads its own session, and all its descendants."""
    members = {member.pid: member for member in family(process.pid)}
    for member in psutil.process_iter():  # orphans have left the family, but not the group
        with suppress(OSError):
            if os.getpgid(member.pid) == process.pid:
                members[member.pid] = member
    for number in (signal.SIGTERM, signal.SIGKILL):
        for member in members.values():
            with suppress(psutil.Error):
                member.send_signal(number)
        deadline = time.monotonic() + _GRACE_S
        while any(map(_alive, members.values())) and time.monotonic() < deadline:
            time.sleep(0.01)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # any that was forked meanwhile
    process.poll()
    for pid in members:  # torch names a segment for a moment, and a signal can fall into it
        for segment in Path("/dev/shm").glob(f"torch_{pid}_*"):
            segment.unlink(missing_ok=True)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
