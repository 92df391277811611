"""Find all processes of the user's command, and kill them so that none of their handlers runs."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

import psutil

from dlexp.processes.groups import family, is_alive
from dlexp.runtime.lifeline import Lifeline
from dlexp.watching import attached
from dlexp.watching.script.launch import CAUGHT, rename_process

_CLEANERS = ("resource_tracker import main;", "torch_shm_manager")
"""These helpers free the script's shared memory once it is gone, and then exit by themselves."""


class Family:
    """The command's process, its descendants, and the orphans that they have left.

    As a context manager, it keeps a guard process that kills them all if dlexp itself is killed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        self._lifeline = Lifeline()
        self._guard = os.fork()
        if not self._guard:
            self._keep_guard()
        with suppress(OSError):
            os.setpgid(self._guard, self._guard)  # a SIGKILL to the job's group must not reach it
        return self

    def __exit__(self, *error: object) -> None:
        if error[0] is not None:
            self.kill()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._guard, signal.SIGKILL)
            os.waitpid(self._guard, 0)
        self._lifeline.close()

    def _keep_guard(self) -> NoReturn:
        """Wait in the forked guard until the pipe closes, which means that dlexp has died."""
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)
            rename_process("script-guard")  # `pkill -9 -f dlexp` must not match it
            with open(self._lifeline.read_end, "rb") as pids:
                for pid in pids.read().split():
                    self._known.update(family(int(pid)))
            self.kill()
        finally:
            os._exit(0)

    def adopt(self, pid: int) -> None:
        """Name the command's own process."""
        self._known.update(family(pid))
        self._lifeline.send(b"%d\n" % pid)

    def members(self) -> list[psutil.Process]:
        """Return the living processes, parents before their children.

        An orphan is recognised by the variable that it has inherited, or from an earlier call.
        """
        parents: dict[psutil.Process, int] = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                parents[process] = process.ppid()
                if process.environ().get(attached.VARIABLE) == str(self._folder):
                    self._known.add(process)
        known = [process for process in parents if process in self._known]
        pids = {process.pid for process in known}
        ordered = [process for process in known if parents[process] not in pids]
        for parent in ordered:  # the list grows meanwhile
            ordered += [p for p, pid in parents.items() if pid == parent.pid and p not in ordered]
        self._known = set(filter(is_alive, ordered))
        return [process for process in ordered if process in self._known]

    def suspend(self) -> list[psutil.Process]:
        """Stop all members, those that are forked meanwhile too, and return them."""
        stopped: list[psutil.Process] = []
        more = self.members()
        while more:
            for process in more:
                with suppress(psutil.Error):
                    if not _is_cleaner(process):
                        process.suspend()
            stopped += more
            more = [process for process in self.members() if process not in stopped]
        return stopped

    def kill(self) -> None:
        """Kill all members. They are stopped first, so that none of them sees another one die."""
        # Children go first: the kernel wakes a stopped process group when it loses its parent.
        for process in reversed(self.suspend()):
            with suppress(psutil.Error):
                if not _is_cleaner(process):
                    process.kill()


def _is_cleaner(process: psutil.Process) -> bool:
    return any(name in " ".join(process.cmdline()) for name in _CLEANERS)
