"""Turn the pieces that a loader's workers return into batches."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap

from dlexp.batching import batching_of
from dlexp.batching.cutting import as_batch as as_batch
from dlexp.batching.cutting import mix as mix
from dlexp.batching.cutting import rebatch as rebatch
from dlexp.contracts import Batch, Shuffling, Task, Work
from dlexp.contracts import Piece as Piece
from dlexp.loaders.streaming import stream
from dlexp.tally import Tally


@dataclass(frozen=True)
class _Turn:
    """No tuple, which a DataLoader would rebuild when it pins memory."""

    task: Task


def deferred(task: Task) -> Piece:
    """What a worker returns for a `Streamed` task. It keeps the task's turn, for `deliver`."""
    return Piece({"streamed": _Turn(task)}, task.stop - task.start)


def with_streams(pieces: Iterable[Piece], work: Work, tally: Tally) -> Iterator[Piece]:
    """Yield the pieces, with the rows of each `Streamed` task in place of its `deferred`."""
    for piece in pieces:
        if piece.rows and isinstance(turn := piece.rows.get("streamed"), _Turn):
            with closing(stream(work, turn.task, tally)) as parts:
                yield from starmap(Piece, parts)
        else:
            yield piece
        del piece


def deliver(
    pieces: Iterable[Piece], work: Work, epoch: int, batch_size: int, tally: Tally
) -> Iterator[Batch]:
    """Return the batches of an epoch's pieces, made in the way that the source names."""
    if work.hooks.streams is not None:
        pieces = with_streams(pieces, work, tally)
    shuffling = Shuffling(work.window, work.seed, epoch)
    return batching_of(work.hooks).batches(pieces, batch_size, shuffling, tally)
