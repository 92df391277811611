"""Take a `Streamed` task piece by piece, in threads of the process that delivers the batches.

No worker could hand such a task over without holding all of it.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing

from dlexp.contracts import Bytes, Read, Rows, Task, Work
from dlexp.errors import SampleError, StallError
from dlexp.loaders.reading import fetch_one, ids_in, skip, where
from dlexp.lookahead import ahead
from dlexp.tally import Tally


def stream(work: Work, task: Task, total: Tally) -> Generator[tuple[Rows | None, int], None, None]:
    """Each piece's rows and their count. After a bad piece, the rest of the task is skipped."""
    assert work.hooks.streams is not None
    parts, done = max(min(work.workers, work.hooks.streams.stream_parts), 1), 0
    with ExitStack() as threads:
        readers = []
        for part in range(parts):
            reader = ahead(_timed(work, task, part, parts), 1, "dlexp-stream", work.stall_timeout_s)
            readers.append(threads.enter_context(closing(reader)))
        try:
            for shares in zip(*readers, strict=True):
                rows: Rows = {}
                for columns, tally in shares:
                    rows |= columns
                    total.add(tally)
                if count := len(rows["id"]):
                    done += count
                    yield rows, count
        except TimeoutError:
            raise StallError.after(
                work.stall_timeout_s, f"the read of {where(work, task)}"
            ) from None
        except SampleError as error:
            skip(work, ids_in(task)[done:], total, error)
            yield None, task.stop - task.start - done


def _timed(work: Work, task: Task, part: int, parts: int) -> Iterator[tuple[Rows, Tally]]:
    tally = Tally()

    def fetch(read: Read) -> Bytes:
        tally.lap("decode")
        data = fetch_one(work, read, tally)
        tally.lap("read")
        return data

    tally.start()
    assert work.hooks.streams is not None
    for rows in work.hooks.streams.stream(task, part, parts, fetch):
        tally.lap("decode")
        yield rows, tally
        tally = Tally()
        tally.start()
