"""Job control for a watched script: Ctrl-Z, `fg`, and input from the terminal."""

import os
import signal
from contextlib import suppress

from dlexp.watching.script.launch import stop_like_a_job


class JobControl:
    """Makes dlexp stop when the script does, because the shell watches only dlexp.

    A script that has moved to a process group of its own is lent the terminal when it needs it.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._stopped_by: int | None = None
        self._has_lent_terminal = False

    def poll(self) -> int | None:
        """Return the script's exit status, minus the signal that killed it, or None if it lives."""
        changed, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not changed:
            return None
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            return os.waitstatus_to_exitcode(status)
        self._stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
        if self._wants_terminal() and _hand_terminal(os.getpgrp(), self._pid):
            self._has_lent_terminal, self._stopped_by = True, None
            os.killpg(self._pid, signal.SIGCONT)
        return None

    def _wants_terminal(self) -> bool:
        if self._stopped_by not in (signal.SIGTTIN, signal.SIGTTOU):
            return False
        return os.getpgid(self._pid) == self._pid

    def is_stopped(self, asked: bool) -> bool:
        """Return whether the job as a whole has stopped. `asked` says that dlexp got SIGTSTP.

        A stop that was aimed at the script alone is not the job's: its SIGCONT would miss dlexp.
        """
        if self._stopped_by is None:
            return False
        by_ctrl_z = self._has_lent_terminal and self._stopped_by == signal.SIGTSTP
        return asked or by_ctrl_z or self._wants_terminal()

    def stop_too(self) -> None:
        """Stop this process until the job is continued."""
        number = signal.SIGTTIN if self._wants_terminal() else signal.SIGTSTP
        self._stopped_by = None
        self.close()
        stop_like_a_job(number)

    def close(self) -> None:
        """Take the terminal back."""
        if self._has_lent_terminal:
            self._has_lent_terminal = False
            _hand_terminal(self._pid, os.getpgrp())


def _hand_terminal(holder: int, receiver: int) -> bool:
    """Make `receiver` the foreground process group if `holder` is. Return whether it was."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == holder:
                os.tcsetpgrp(terminal.fileno(), receiver)
                return True
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
