"""Sample the memory of whole process trees."""

import os
import time
from contextlib import suppress
from pathlib import Path

from dlexp.processes.groups import family

_DUTY = 0.005  # the share of one core that sampling memory may take from the measurement
_FASTEST_S = 0.1


class PeakMemory:
    """Tracks the peak memory of some process trees on Linux, with shared pages counted once."""

    def __init__(self, pids: list[int], forked_from: int = 0) -> None:
        self.bytes: int | None = None
        self.latest: int | None = None
        self._pids = pids
        self._server = forked_from
        self._next = 0.0

    def sample_if_due(self) -> None:
        if time.monotonic() >= self._next:
            start = time.thread_time()
            self.sample()
            self._next = time.monotonic() + max(_FASTEST_S, (time.thread_time() - start) / _DUTY)

    def sample(self) -> None:
        pids = [process.pid for pid in self._pids for process in family(pid)]
        status = [_kilobytes(pid, "status") for pid in pids]
        # The kernel records each process's own peak, so sampling cannot miss that much.
        seen = [fields["VmHWM"] for fields in status if "VmHWM" in fields]
        if seen:
            maps = [_kilobytes(pid, "smaps_rollup") for pid in pids]
            private = sum(fields.get("Pss_Anon", fields.get("Pss", 0)) for fields in maps)
            # Add the fork server's share of the pages that the ranks inherited: PSS charges it
            # to the server.
            server = _kilobytes(self._server, "smaps_rollup")
            private += max(server.get("Pss_Anon", 0) - server.get("Private_Dirty", 0), 0)
            shared = max(sum(fields.get("Pss_Shmem", 0) for fields in maps), _open_segments(pids))
            # The processes map the same libraries. Their proportional share would shrink whenever
            # some other program has torch loaded too.
            split = any("Pss_Anon" in fields for fields in maps)
            status.append(_kilobytes(self._server, "status"))
            libraries = max(fields.get("RssFile", 0) for fields in status) if split else 0
            self.latest = private + shared + libraries
            self.bytes = max(self.bytes or 0, *seen, self.latest)


def _kilobytes(pid: int, name: str) -> dict[str, int]:
    """Return the "Name: 12 kB" lines of a process's file in /proc, with their values in bytes."""
    try:
        lines = [line.split() for line in Path(f"/proc/{pid}/{name}").read_text().splitlines()]
    except OSError:
        return {}
    return {words[0][:-1]: int(words[1]) * 1024 for words in lines if words[-1:] == ["kB"]}


def _open_segments(pids: list[int]) -> int:
    """Return the bytes of shared memory that the processes hold open.

    A batch that waits in a DataLoader's queue is not mapped anywhere, so only its descriptor shows
    it.
    """
    sizes = {}
    for pid in pids:
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if os.readlink(link).startswith(("/dev/shm/", "/memfd:")):
                        info = link.stat()
                        sizes[info.st_dev, info.st_ino] = info.st_blocks * 512
    return sum(sizes.values())
