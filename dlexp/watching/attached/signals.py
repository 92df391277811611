"""Note the signals that a script's process gets, or under `explain` keep them from its handlers.

This module loads at Python's start-up, so it uses the built-in `_signal` and imports little else.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HIGH_DESCRIPTOR = 200
_ENDING = {
    getattr(_signal, f"SIG{name}")
    for name in ("INT", "TERM", "HUP", "QUIT", "ABRT", "USR1", "USR2", "XCPU")
}
"""The signals with which users and schedulers end a job, or warn that they are about to."""
_WAIT_FOR_KILL_S = 0.5

paused = False
"""True once `explain` has paused this process. From then on, no timer's handler runs either."""


def open_for_appending(file: str | os.PathLike[str]) -> int:
    """Return a descriptor with a high number, which the script's own files are unlikely to get.

    A script that closes all descriptors would otherwise reuse ours, and we would write to its file.
    """
    low = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600)
    try:
        return fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    finally:
        os.close(low)


def keep_receipts(folder: str) -> None:
    """Have Python append the number of each signal that it handles to PID.signals, as one byte.

    Python's C-level handler writes that byte at once, even while the main thread is busy, and the
    script's handlers stay untouched. An event loop that needs the wake-up descriptor replaces it.
    """
    try:
        receipts = open_for_appending(os.path.join(folder, f"{os.getpid()}.signals"))
    except OSError:
        return
    _signal.set_wakeup_fd(receipts, warn_on_full_buffer=False)

    def stop_in_forked_child() -> None:
        current = _signal.set_wakeup_fd(-1)
        if current not in (receipts, -1):
            _signal.set_wakeup_fd(current)

    os.register_at_fork(after_in_child=stop_in_forked_child)


class _Disarmed:
    """A signal handler that is installed in place of the script's own."""

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def __call__(self, number: int, frame: Any) -> None:
        if number in _ENDING:
            # If dlexp got the signal too, it now kills all processes together. Dying first would
            # let a parent notice, and run its `except` and `finally` blocks.
            time.sleep(_WAIT_FOR_KILL_S)
            _signal.signal(number, _signal.SIG_DFL)
            os.kill(os.getpid(), number)
        elif not paused or number == _signal.SIGCHLD:  # a trial must notice a worker's death
            self.theirs(number, frame)


def disarm_handlers() -> None:
    """Make an ending signal kill this process, whatever handler the script sets for it.

    `explain` keeps the script out of its process group and terminal. This covers signals that
    reach the script directly, as those of Slurm, systemd and `pkill` do.
    """
    install, look_up = _signal.signal, _signal.getsignal

    def as_the_script_set_it(handler: Any) -> Any:
        return handler.theirs if isinstance(handler, _Disarmed) else handler

    def set_handler(number: int, handler: Any) -> Any:
        ours = _Disarmed(handler) if callable(handler) else handler
        return as_the_script_set_it(install(number, ours))

    def get_handler(number: int) -> Any:
        return as_the_script_set_it(look_up(number))

    _signal.signal, _signal.getsignal = set_handler, get_handler
    set_handler(_signal.SIGINT, look_up(_signal.SIGINT))  # Python's raises KeyboardInterrupt
