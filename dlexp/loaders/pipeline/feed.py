"""Keep a bounded window of chunks in flight, and deliver them in order."""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from dlexp.contracts import Batch, Feed, Task, Tasks, Whole, Work
from dlexp.index import Array
from dlexp.loaders.batcher import Piece, deliver
from dlexp.loaders.pipeline.assembler import assembled
from dlexp.loaders.pipeline.chunk import Chunk
from dlexp.loaders.pipeline.crew import Crew
from dlexp.loaders.tasks import LARGE_READ, group, one_core_each
from dlexp.memory import BufferPool, page_aligned
from dlexp.tally import Tally


@dataclass
class PipelineFeed(Feed):
    work: Work
    workers: int
    readers: int
    batch_size: int
    prefetch: int
    read_ahead_bytes: float

    def __post_init__(self) -> None:
        self.work.store.connect()
        self._pool = BufferPool(self.work.allocate, spare=2 * (self.prefetch + self.workers + 2))
        reads = (self.prefetch + 1) * self.batch_size + self.readers + self.workers
        self._read_pool = BufferPool(self._read_buffer, spare=reads)
        self._one_core_each = one_core_each()

    def _read_buffer(self, size: int) -> Array:
        return self.work.allocate(size) if size >= LARGE_READ else page_aligned(size)

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        readers = self.readers if self.workers or self.prefetch else 0
        crew = Crew(
            self.work, epoch, readers, self.workers, self._read_pool.take, self._one_core_each
        )

        def cut(pieces: Iterator[Piece], tally: Tally) -> Iterator[Batch]:
            return deliver(pieces, self.work, epoch, self.batch_size, tally)

        try:
            pieces = self._pieces(group(tasks, self.batch_size), crew)
            if self.workers and self.prefetch and (self.work.grouped or self.work.window):
                yield from assembled(
                    pieces, cut, self.prefetch, crew.interrupt, self.work.profile, tally
                )
            else:  # each piece is a batch already, or the work is to be synchronous
                yield from cut(pieces, tally)
        finally:
            crew.stop(tally)

    def _pieces(self, runs: Iterator[list[Task]], crew: Crew) -> Iterator[Piece]:
        window: deque[Chunk] = deque()

        def admit() -> bool:
            run = next(runs, None)
            if run is not None:
                window.append(Chunk(run, self._pool))
                crew.submit(window[-1])
            return run is not None

        while window or admit():
            while self._has_room(window) and admit():
                pass
            crew.wait(window[0])
            chunk = window.popleft()
            while not chunk.errors and self._has_room(window) and admit():
                pass
            yield chunk.piece()

    def _has_room(self, window: deque[Chunk]) -> bool:
        """`prefetch` chunks, and more while so few tasks would leave threads idle.

        That happens with small batches, and `read_ahead_bytes` bounds it.
        """
        if len(window) < self.prefetch:
            return True
        if not self.prefetch:
            return False
        if isinstance(self.work.source, Whole):  # a batch for each worker, of a size unknown
            return len(window) < self.workers + self.prefetch - 1
        count = sum(len(chunk.tasks) for chunk in window)
        if count >= self.readers + self.workers:
            return False
        source, task = self.work.source, window[-1].tasks[0]
        encoded = sum(max(read.length, 0) for read in source.reads(task))
        decoded = (task.stop - task.start) * (source.sample_bytes or encoded)
        return (count + len(window[-1].tasks)) * (encoded + decoded) <= self.read_ahead_bytes

    def close(self) -> None:
        self._pool = self._read_pool = BufferPool(self.work.allocate, spare=0)
