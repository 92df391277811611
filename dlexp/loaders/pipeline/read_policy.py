"""Who reads, and how many tasks a thread takes at once.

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
_WAIT_S = 60e-6  # for each read; a flash drive takes longer
_STRIKES = 3


class ReadPolicy:
    """Decoder threads update this without a lock. A lost update only makes an estimate stale."""

    def __init__(self) -> None:
        self.direct = True
        """Whether decoders still read for themselves. Once false, it stays so."""
        self.tasks_at_once = 1
        self.task_bytes = 0
        """The memory that a task's reads took lately."""
        self._strikes = 0

    def before_reading(self, reads: Sequence[Read]) -> None:
        """A large read is worth a hand-over, and too long to find out by waiting for it."""
        if any(read.length >= LARGE_READ for read in islice(reads, 4)):
            self.direct = False

    def after_reading(self, tasks: int, size: int, waited_s: float) -> None:
        """One wait may be for a CPU or for the GIL. Several in a row are the storage's."""
        self.task_bytes = size // tasks + mmap.PAGESIZE
        self._strikes = self._strikes + 1 if waited_s > tasks * _WAIT_S else 0
        if self._strikes >= _STRIKES or size > tasks * LARGE_READ:
            self.direct = False

    def after_working(self, tasks: int, seconds: float) -> None:
        """Aim at claims that take `_CLAIM_S`, and grow toward that by at most four times."""
        wanted = int(_CLAIM_S * tasks / seconds)
        self.tasks_at_once = max(min(wanted, 4 * self.tasks_at_once, _MOST), 1)
