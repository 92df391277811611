"""Turn the pieces that a loader's workers return into batches."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap

from dlexp.batching import batching_of
from dlexp.contracts import Batch, Piece, Shuffling, Task, Tasks, Work
from dlexp.loaders.streaming import Streamer
from dlexp.tally import Tally


@dataclass(frozen=True)
class _Turn:
    """This is a class rather than a tuple, because DataLoader rebuilds tuples to pin memory."""

    task: Task


def deferred(task: Task) -> Piece:
    """What a worker returns for a `Streamed` task. It keeps the task's turn, for `deliver`."""
    return Piece({"streamed": _Turn(task)}, task.stop - task.start)


def with_streams(
    pieces: Iterable[Piece], work: Work, tally: Tally, epoch: int = 0
) -> Generator[Piece, None, None]:
    """Yield the pieces, with the rows of each `Streamed` task in place of its `deferred`."""
    with closing(Streamer(work, epoch)) as streamer:
        for piece in pieces:
            if piece.rows and isinstance(turn := piece.rows.get("streamed"), _Turn):
                with closing(streamer.stream(turn.task, tally)) as parts:
                    yield from starmap(Piece, parts)
            else:
                yield piece
            del piece


def deliver(
    pieces: Iterable[Piece],
    work: Work,
    epoch: int,
    batch_size: int,
    tally: Tally,
    tasks: Tasks | None = None,
) -> Iterator[Batch]:
    """Return the batches of an epoch's pieces, made in the way that the source names.

    A feed that gives the `tasks` that the pieces came from says so with `Feed.arranges`.
    """
    if work.source.streams:
        pieces = with_streams(pieces, work, tally, epoch)
    window = work.window
    if arrange := getattr(tasks, "arrange", None):
        pieces, window = arrange(pieces, tally), 0
    shuffling = Shuffling(window, work.seed, epoch)
    return batching_of(work.source).batches(pieces, batch_size, shuffling, tally)
