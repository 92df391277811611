"""Keep a bounded window of chunks in flight, and deliver them in order."""

from collections import deque
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

from dlexp.contracts import Batch, Feed, Task, Tasks, Work
from dlexp.index import Array
from dlexp.loaders.batcher import Piece, deliver
from dlexp.loaders.pipeline.assembler import assembled
from dlexp.loaders.pipeline.cache import DecodedCache
from dlexp.loaders.pipeline.chunk import POOLED_FROM, Chunk
from dlexp.loaders.pipeline.crew import Crew
from dlexp.loaders.pipeline.read_ahead import ReadAhead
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
        self._options = options
        self.times_out = options.workers > 0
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
        chunks: deque[Chunk] = deque()
        limit = ReadAhead(self.work, self._options)

        def admit() -> bool:
            run = next(runs, None)
            if run is not None:
                limit.add(run)
            crew.more_coming = run is not None and limit.most > 1
            if run is not None:
                chunks.append(self.chunk(run))
                crew.submit(chunks[-1])
            return run is not None

        while chunks or admit():
            while limit.has_room(crew.largest_read) and admit():
                pass
            crew.wait(chunks[0])
            chunk = chunks.popleft()
            limit.remove_oldest()
            while not chunk.errors and limit.has_room(crew.largest_read) and admit():
                pass
            yield chunk.piece()

    def close(self) -> None:
        self._pool = self._read_pool = BufferPool(self.work.allocate, spare=0)
        self._cache = None
