"""Let other processes notice that this one has died, even of SIGKILL.

A lifeline is a pipe whose write end only this process holds. When the process dies, the kernel
closes that end, and whoever reads the other end sees the end of the file.
"""

import os
import subprocess
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Self

_PARENT_CHECK_S = 1
_held: set["Lifeline"] = set()


class Lifeline:
    """A pipe from this process to a process that must not outlive it.

    Example:
        with Lifeline() as lifeline:
            subprocess.Popen(["cat"], stdin=lifeline.read_end)  # it ends with the block, or with us
    """

    def __init__(self) -> None:
        self.read_end, self._write_end = os.pipe()
        _held.add(self)

    @property
    def is_held(self) -> bool:
        """True if the lifeline is open, and this is the process that made it."""
        return self in _held

    def send(self, data: bytes) -> None:
        os.write(self._write_end, data)

    def close(self) -> None:
        """Send a newline, which tells the reader that this is no crash, and close the pipe."""
        if self.is_held:
            self.send(b"\n")
            _held.remove(self)
            os.close(self._write_end)
            os.close(self.read_end)

    def run_if_killed(self, command: str, argument: str) -> None:
        """Have a detached shell run `command` if this process dies before it calls `close`.

        Args:
            command: A line for /bin/sh, such as `rm -rf -- "$1"`.
            argument: The value of `$1`.
        """
        script = f"exec 3<&0; (read -r line <&3 || {{ {command}; }}) &"
        subprocess.run(
            ["/bin/sh", "-c", script, "dlexp-janitor", argument],
            stdin=self.read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,  # a signal to our process group must not reach it
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _drop_after_fork() -> None:
    """Close the write ends in a forked child, which would otherwise keep the pipes open."""
    while _held:
        os.close(_held.pop()._write_end)


os.register_at_fork(after_in_child=_drop_after_fork)


def when_cut(read_end: int, action: Callable[[], object], parent: int | None = None) -> None:
    """In a child process, call `action` from a background thread once a lifeline ends.

    Args:
        read_end: The descriptor of a `Lifeline`, or the sentinel of a multiprocessing parent.
        action: What ends this process.
        parent: If given, also act once this process has another parent. A sentinel needs that,
            because every later fork of the parent keeps it open.
    """

    def watch() -> None:
        while not wait([read_end], _PARENT_CHECK_S if parent else None) and os.getppid() == parent:
            pass
        action()

    threading.Thread(target=watch, name="dlexp-lifeline", daemon=True).start()
