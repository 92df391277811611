"""How many chunks the pipeline keeps in flight."""

from collections import deque
from typing import TYPE_CHECKING

from dlexp.contracts import UNKNOWN_LENGTH, Task, Work

if TYPE_CHECKING:
    from dlexp.loaders.pipeline import Pipeline


class ReadAhead:
    """`prefetch` chunks, and more while so few tasks would leave threads idle.

    That happens with small batches, and `read_ahead_mb` bounds it. A file whose size was never
    listed counts as the largest that has been read so far. For the thread that hands out work.
    """

    def __init__(self, work: Work, options: "Pipeline") -> None:
        self._source, self._options = work.source, options
        self._task_is_batch = work.hooks.task_is_batch
        self.most = options.prefetch
        """As many as would keep all threads busy."""
        self._held: deque[tuple[int, int]] = deque()
        """Of each chunk in flight: the bytes that are known, and the files of unknown size."""
        self._bytes = self._unlisted = 0

    def add(self, run: list[Task]) -> None:
        options, known, unlisted = self._options, 0, 0
        if options.prefetch and self._task_is_batch:  # a batch for each worker
            self.most = max(options.prefetch, options.workers + options.prefetch - 1)
        elif options.prefetch:
            busy = -(-max(options.readers + options.workers, 8 * options.workers) // len(run))
            self.most = max(options.prefetch, busy)
            # Long runs never go past `prefetch`, and sizing them would take the trainer's time.
            if busy > options.prefetch:
                known, unlisted = self._size(run)
        self._held.append((known, unlisted))
        self._bytes += known
        self._unlisted += unlisted

    def _size(self, run: list[Task]) -> tuple[int, int]:
        """A sample of no stated size is taken to decode to as much as was read for it."""
        lengths = [read.length for task in run for read in self._source.reads(task)]
        unlisted = lengths.count(UNKNOWN_LENGTH)
        encoded = sum(length for length in lengths if length != UNKNOWN_LENGTH)
        if (each := self._source.sample_bytes) is None:
            return 2 * encoded, 2 * unlisted
        return encoded + each * sum(stop - start for start, stop in run), unlisted

    def remove_oldest(self) -> None:
        known, unlisted = self._held.popleft()
        self._bytes -= known
        self._unlisted -= unlisted

    def has_room(self, largest_read: int) -> bool:
        """Whether one more chunk, as large as the last, may start."""
        if len(self._held) < self._options.prefetch:
            return True
        if len(self._held) >= self.most:
            return False
        known, unlisted = self._held[-1]
        if unlisted and not largest_read:
            return False
        size = self._bytes + known + (self._unlisted + unlisted) * largest_read
        return size <= self._options.read_ahead_mb * 1e6 or not size
