"""Take a `Streamed` task piece by piece, in threads of the process that delivers the batches.

No worker could hand such a task over without holding all of it.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing

from dlexp.contracts import (
    BAD_ROWS,
    Bytes,
    PlainScope,
    Read,
    Rows,
    StreamsInScope,
    Task,
    Work,
    offered,
)
from dlexp.errors import SampleError, StallError
from dlexp.loaders.draws import own_draws
from dlexp.loaders.reading import fetch_one, ids_in, skip, where
from dlexp.lookahead import ahead
from dlexp.tally import Tally


def stream(
    work: Work, task: Task, total: Tally, epoch: int = 0
) -> Generator[tuple[Rows | None, int], None, None]:
    """Each piece's rows and their count. After a bad piece, the rest of the task is skipped."""
    assert work.hooks.streams is not None
    parts, done = max(min(work.workers, work.hooks.streams.stream_parts), 1), 0
    with ExitStack() as threads:
        readers = []
        for part in range(parts):
            reader = ahead(
                _timed(work, task, part, parts, epoch), 1, "dlexp-stream", work.stall_timeout_s
            )
            readers.append(threads.enter_context(closing(reader)))
        try:
            for shares in zip(*readers, strict=True):
                rows: Rows = {}
                for columns, tally in shares:
                    rows |= columns
                    total.add(tally)
                if count := len(rows["id"]):
                    done += count
                    for at, reason in enumerate(rows.get(BAD_ROWS, ())):
                        if not work.skip_bad:
                            raise reason
                        skip(work, [int(rows["id"][at])], total, reason)
                    yield None if BAD_ROWS in rows else rows, count
        except TimeoutError:
            raise StallError.after(
                work.stall_timeout_s, f"the read of {where(work, task)}"
            ) from None
        except SampleError as error:
            skip(work, ids_in(task)[done:], total, error)
            yield None, task.stop - task.start - done


def _timed(
    work: Work, task: Task, part: int, parts: int, epoch: int
) -> Iterator[tuple[Rows, Tally]]:
    scope = PlainScope(epoch, Tally())

    def fetch(read: Read) -> Bytes:
        scope.tally.lap("decode")
        data = fetch_one(work, read, scope.tally)
        scope.tally.lap("read")
        return data

    scope.tally.start()
    assert work.hooks.streams is not None
    if scoped := offered(work.source, StreamsInScope):
        pieces = scoped.stream_in(task, scope, fetch)
    else:
        pieces = work.hooks.streams.stream(task, part, parts, fetch)
    with own_draws(work, epoch, task.start):
        for rows in pieces:
            scope.tally.lap("decode")
            yield rows, scope.tally
            scope.tally = Tally()
            scope.tally.start()
