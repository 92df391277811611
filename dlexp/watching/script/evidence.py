"""Find out who else got a signal that dlexp got. The kernel does not tell that."""

import os
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from dlexp.watching.script.launch import CAUGHT

WINDOW_S = 0.25
"""Copies of a signal that arrive this close together are taken for one act of the sender's."""

# The shell prints the number of each signal that it gets, and exits when its input is closed.
_WITNESS = """
for n in "$@"; do trap "echo $n; woken=1" "$n"; done
echo 0
while woken=; read -r line || [ "$woken" ]; do :; done
"""


class _Sightings:
    """The signals that one process has had, each of which can be claimed once."""

    def __init__(self) -> None:
        self._times: defaultdict[int, list[float]] = defaultdict(list)

    def add(self, number: int, at: float) -> None:
        self._times[number] = [*self._times[number][-20:], at]

    def claim(self, number: int, since: float) -> bool:
        recent = [at for at in self._times[number] if at >= since]
        self._times[number] = recent[1:]
        return bool(recent)


class Witness:
    """An idle child process. A signal that reaches it was not meant for dlexp alone.

    One in dlexp's process group gets what a terminal or `killpg` sends. One in a session of its own
    gets only what is sent to every process of the job, as Slurm and systemd do.
    """

    def __init__(self, own_session: bool) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WITNESS, "witness", *map(str, sorted(CAUGHT))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={},
            start_new_session=own_session,
        )
        assert self._shell.stdout is not None
        self._output = self._shell.stdout
        self._output.readline()  # its traps are set
        os.set_blocking(self._output.fileno(), False)
        self._sightings = _Sightings()

    def listen(self) -> None:
        for number in (self._output.read(4096) or b"").split():
            self._sightings.add(int(number), time.monotonic())

    def claim(self, number: int, since: float) -> bool:
        """Return whether the witness has had this signal since then, and forget that one."""
        self.listen()
        return self._sightings.claim(number, since)

    def close(self) -> None:
        with self._shell:
            self._shell.kill()


class Receipts:
    """The signals that one Python process has handled, as `attached.signals` notes them."""

    def __init__(self, folder: Path, pid: int) -> None:
        self._file, self._offset = folder / f"{pid}.signals", 0
        self._sightings, self._sent = _Sightings(), _Sightings()
        self.ever: set[int] = set()
        with suppress(OSError):  # older receipts can only be dated by the file
            self.listen(age_s=max(time.time() - self._file.stat().st_mtime, 0))

    def listen(self, age_s: float = 0) -> None:
        with suppress(OSError), self._file.open("rb") as file:
            file.seek(self._offset)
            for number in file.read():
                self._offset += 1
                self.ever.add(number)
                now = time.monotonic()
                if not self._sent.claim(number, since=now - 4 * WINDOW_S):
                    self._sightings.add(number, now - age_s)

    def expect(self, number: int) -> None:
        """Note that dlexp sends this signal, so that its receipt is not taken for another's."""
        self._sent.add(number, time.monotonic())

    def claim(self, number: int, since: float) -> bool:
        """Return whether somebody else has sent this signal since then, and forget that one."""
        self.listen()
        return self._sightings.claim(number, since)
