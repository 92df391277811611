"""Decide which threads read, and how many tasks a decoder takes at once.

Handing a task from a reader to a decoder costs more than reading a small file from the page cache.
So decoders read for themselves, several tasks at a time, until reads are seen to wait.
"""

import mmap
from collections.abc import Sequence
from itertools import islice

from dlexp.contracts import Read
from dlexp.loaders.reading import LARGE_READ

_MOST = 32
_CLAIM_S = 0.05
_WAIT_S = 60e-6  # a read that blocks for longer did not come from the page cache
_STRIKES = 3


class ReadPolicy:
    """The running estimates that decide who reads and how many tasks a decoder claims.

    Decoder threads update them without a lock, since a lost update only makes an estimate stale.
    """

    def __init__(self) -> None:
        self.direct = True
        """True while the decoders read for themselves. Once it is false, it stays so for the epoch.
        """
        self.tasks_at_once = 1
        self.task_bytes = 0
        """The memory that a task's reads took lately."""
        self._strikes = 0

    def before_reading(self, reads: Sequence[Read]) -> None:
        """Switch to the readers at once for a large read, which is worth the hand-over."""
        if any(read.length >= LARGE_READ for read in islice(reads, 4)):
            self.direct = False

    def after_reading(self, tasks: int, size: int, waited_s: float) -> None:
        """Switch to the readers after several slow reads. One may only have waited for the GIL."""
        self.task_bytes = size // tasks + mmap.PAGESIZE
        self._strikes = self._strikes + 1 if waited_s > tasks * _WAIT_S else 0
        if self._strikes >= _STRIKES or size > tasks * LARGE_READ:
            self.direct = False

    def after_working(self, tasks: int, seconds: float) -> None:
        """Adjust `tasks_at_once` so that a claim takes `_CLAIM_S`. It at most quadruples
        each time."""
        wanted = int(_CLAIM_S * tasks / seconds)
        self.tasks_at_once = max(min(wanted, 4 * self.tasks_at_once, _MOST), 1)
