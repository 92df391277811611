"""Hand a loader's pieces to the stream stages. No other module of the loaders imports those."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from dlexp.contracts import Batch, Feed, Piece, Tasks, Work
from dlexp.loaders.streaming import with_streams
from dlexp.order.plan import Plan
from dlexp.order.ranges import span
from dlexp.stream.cutting import Cut
from dlexp.stream.stages import through
from dlexp.stream.stream import Chain, Stream
from dlexp.stream.thread import in_thread
from dlexp.tally import Tally


def deliver(
    pieces: Iterable[Piece],
    work: Work,
    epoch: int,
    batch_size: int,
    tally: Tally,
    tasks: Tasks | None = None,
) -> Iterator[Batch]:
    """Return an epoch's batches: its pieces, after all stream stages.

    Args:
        pieces: What `unpack` returned for each run of tasks, in the order of the tasks.
        work: What the loader was opened with.
        epoch: The epoch that `Feed.batches` was called for.
        batch_size: The loader's `batch_size`.
        tally: The epoch's tally, to which the stages add their times.
        tasks: The `tasks` that `Feed.batches` was given. A feed that passes them sets
            `Feed.arranges`. Its passes can then resume, and can have stages of the user's.

    Example:
        yield from deliver(pieces, work, epoch, options.batch_size, tally, tasks)
    """
    stream = _stream_of(tasks, work, epoch, batch_size)
    return stream.batches(with_streams(pieces, work, tally, epoch), tally)


def _stream_of(tasks: Tasks | None, work: Work, epoch: int, batch_size: int) -> Stream:
    if isinstance(tasks, Chain):
        return tasks.stream
    return Stream(Plan(span(0, 0), batch_size, epoch), work, work.allocate)


def rebatch(pieces: Iterable[Piece], batch_size: int) -> Iterator[Batch]:
    """Cut pieces into batches with no other stage, for a loader that shuffles and
    collates itself."""
    return filter(None, through(Cut(batch_size), pieces))


class Supply(NamedTuple):
    """The pieces of an epoch that a `PieceFeed` has started."""

    work: Work
    pieces: Callable[[Tally], Iterable[Piece]]
    """A function that returns the pieces. It adds their counts to the tally that it is given, which
    belongs to the thread that takes them."""
    depth: int = 0
    """The number of batches that a background thread may assemble ahead. With 0, there is no
    thread."""
    interrupt: Callable[[], float] = lambda: 0
    """A function that ends the background thread's wait for a piece. It returns the seconds to wait
    for that thread to exit."""


class PieceFeed(Feed):
    """A feed that turns tasks into pieces, and knows nothing of batches."""

    arranges = True
    batch_size: int

    @abstractmethod
    def supply(self, epoch: int, tasks: Tasks, tally: Tally) -> AbstractContextManager[Supply]:
        """Start an epoch's workers on entry, and stop them on exit, in the trainer's thread."""

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        with self.supply(epoch, tasks, tally) as supply:
            work = supply.work
            stages = _stream_of(tasks, work, epoch, self.batch_size).batches

            def pieces(own: Tally) -> Iterable[Piece]:
                return with_streams(supply.pieces(own), work, own, epoch)

            if supply.depth:
                yield from in_thread(
                    pieces, stages, supply.depth, supply.interrupt, tally, work.profile
                )
            else:
                yield from stages(pieces(tally), tally)
