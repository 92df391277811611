"""Run a script for `explain`, so that none of its handlers runs, however `explain` ends.

The script gets a process group of its own and no controlling terminal, so Ctrl-C and signals to the
job reach dlexp alone, which then kills it. It can still read from a terminal on its stdin.
`attached.signals` covers signals that are sent to the script itself.
"""

import fcntl
import os
import signal
import subprocess
import termios
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dlexp.errors import DlexpError
from dlexp.processes.signals import Interrupted, handling
from dlexp.watching import attached
from dlexp.watching.script import launch
from dlexp.watching.script.family import Family

_HARMLESS = {signal.SIGCONT, signal.SIGWINCH, signal.SIGURG, getattr(signal, "SIGINFO", None)}


class Confined:
    """The running script. Signals to dlexp are noted, and raised by the next `poll`."""

    process: "subprocess.Popen[bytes]"

    def __init__(self, family: Family) -> None:
        self._family = family
        self._signal: int | None = None

    def poll(self) -> int | None:
        """Return the exit status, or None while the script runs. A signal raises `Interrupted`."""
        status = self.process.poll()
        if self._signal:
            raise Interrupted(self._signal)
        return status

    def on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGTSTP:
            stopped = self._family.suspend()
            launch.stop_like_a_job(number)
            for process in reversed(stopped):
                with suppress(psutil.Error):
                    process.resume()
        else:
            self._signal = self._signal or number


def _leave_group_and_terminal() -> None:
    """Leave dlexp's process group and its terminal.

    `setsid` would do both, but a session's leader may not call `setpgrp`, and some scripts do.
    """
    os.setpgid(0, 0)
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


@contextmanager
def confined(
    words: Sequence[str], folder: Path, variables: Mapping[str, str]
) -> Iterator[Confined]:
    """Start the command, and kill all of its processes when the block ends."""
    (folder / attached.EXPLAINING).touch()
    numbers = launch.CAUGHT - _HARMLESS - launch.ignored_signals()
    family = Family(folder)
    script = Confined(family)
    with handling(numbers, script.on_signal), family:
        script.process = launch.start(words, folder, variables, _leave_group_and_terminal)
        family.adopt(script.process.pid)
        try:
            yield script
        except DlexpError:
            script.poll()  # a signal to the whole job also ends workers, and is the real cause
            raise
        finally:
            family.kill()
            script.process.wait()
