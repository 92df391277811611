"""Keep a bounded window of chunks in flight, and deliver them in order."""

from collections import deque
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

from dlexp.contracts import Batch, Feed, Task, Tasks, Whole, Work
from dlexp.index import Array
from dlexp.loaders.batcher import Piece, deliver
from dlexp.loaders.pipeline.assembler import assembled
from dlexp.loaders.pipeline.cache import DecodedCache
from dlexp.loaders.pipeline.chunk import POOLED_FROM, Chunk
from dlexp.loaders.pipeline.crew import Crew
from dlexp.loaders.tasks import LARGE_READ, group, one_core_each
from dlexp.memory import BufferPool, page_aligned
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.pipeline import Pipeline


class PipelineFeed(Feed):
    def __init__(self, options: "Pipeline", work: Work, spare: int = 0) -> None:
        self.work, self.batch_size = work, options.batch_size
        self.workers, self.readers, self.prefetch = (
            options.workers,
            options.readers,
            options.prefetch,
        )
        self.read_ahead_bytes = options.read_ahead_mb * 1e6
        work.store.connect()
        self._pool = BufferPool(work.allocate, spare or 2 * (self.prefetch + self.workers + 2))
        reads = (self.prefetch + 1) * self.batch_size + self.readers + self.workers
        self._read_pool = BufferPool(self._read_buffer, spare or reads)
        self._one_core_each = one_core_each()
        self._cache = None
        if options.decoded_cache == "memory":
            self._cache = DecodedCache(work.source, options.decoded_cache_mb * 1e6)
            self.details = self._cache.details

    def _read_buffer(self, size: int) -> Array:
        return self.work.allocate(size) if size >= LARGE_READ else page_aligned(size)

    def crew(self, epoch: int) -> Crew:
        readers = self.readers if self.workers or self.prefetch else 0
        tools = (self._read_pool.take, self._one_core_each, self._cache)
        return Crew(self.work, epoch, readers, self.workers, *tools)

    def chunk(self, run: list[Task]) -> Chunk:
        return Chunk(run, self._pool)

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        crew = self.crew(epoch)

        def cut(pieces: Iterator[Piece], tally: Tally) -> Iterator[Batch]:
            return deliver(pieces, self.work, epoch, self.batch_size, tally)

        try:
            pieces = self._pieces(group(tasks, self.batch_size), crew)
            cutting = self.work.grouped and not self.work.divisible
            # Handing out work takes the trainer's thread 0.1 ms, which small batches would feel.
            small = (self.work.source.sample_bytes or POOLED_FROM) * self.batch_size < POOLED_FROM
            if self.workers and self.prefetch and (cutting or small or self.work.window):
                yield from assembled(
                    pieces, cut, self.prefetch, crew.interrupt, self.work.profile, tally
                )
            else:  # each piece is a batch already, or the work is to be synchronous
                yield from cut(pieces, tally)
        finally:
            crew.stop(tally)

    def _pieces(self, runs: Iterator[list[Task]], crew: Crew) -> Iterator[Piece]:
        window: deque[Chunk] = deque()
        most = self.prefetch

        def admit() -> bool:
            nonlocal most
            run = next(runs, None)
            crew.more_coming = run is not None and most > 1
            if run is not None:
                if not window or self.work.grouped or not self.work.source.sample_bytes:
                    most = self._most_chunks(run)
                window.append(self.chunk(run))
                crew.submit(window[-1])
            return run is not None

        while window or admit():
            while len(window) < most and admit():
                pass
            crew.wait(window[0])
            chunk = window.popleft()
            while not chunk.errors and len(window) < most and admit():
                pass
            yield chunk.piece()

    def _most_chunks(self, run: list[Task]) -> int:
        """`prefetch`, and more while so few tasks would leave threads idle.

        That happens with small batches, and `read_ahead_bytes` bounds it.
        """
        source, task = self.work.source, run[0]
        if not self.prefetch:
            return 0
        if isinstance(source, Whole):  # a batch for each worker, of a size that is not known
            return max(self.prefetch, self.workers + self.prefetch - 1)
        encoded = sum(max(read.length, 0) for read in source.reads(task))
        size = len(run) * (encoded + (task.stop - task.start) * (source.sample_bytes or encoded))
        busy = -(-max(self.readers + self.workers, 8 * self.workers) // len(run))
        return max(self.prefetch, min(busy, int(self.read_ahead_bytes // max(size, 1))))

    def close(self) -> None:
        self._pool = self._read_pool = BufferPool(self.work.allocate, spare=0)
        self._cache = None
