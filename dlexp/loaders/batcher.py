"""Cut decoded rows into batches, for every loader."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

import numpy as np

from dlexp.contracts import COLUMN, Batch, Rows, Task, Whole, Work
from dlexp.loaders.columns import Columns, join, take, tensor, whole_batch
from dlexp.loaders.streaming import stream
from dlexp.tally import Tally


class Piece(NamedTuple):
    """The rows of a run of tasks. Fewer than `planned` if some were skipped; None if all were."""

    rows: Rows | None
    planned: int


@dataclass(frozen=True)
class _Turn:
    """No tuple, which a DataLoader would rebuild when it pins memory."""

    task: Task


def deferred(task: Task) -> Piece:
    """What a worker returns for a `Streamed` task. It keeps the task's turn, for `deliver`."""
    return Piece({"streamed": _Turn(task)}, task.stop - task.start)


def _with_streams(pieces: Iterable[Piece], work: Work, tally: Tally) -> Iterator[Piece]:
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
    if isinstance(work.source, Whole):
        return (whole_batch(rows) for rows, _ in pieces if rows)
    if hasattr(work.source, "stream_parts"):
        pieces = _with_streams(pieces, work, tally)
    if work.window > 1:
        pieces = mix(pieces, work.window, work.seed, epoch, tally)
    return rebatch(pieces, batch_size)


def mix(
    pieces: Iterable[Piece], window: int, seed: int, epoch: int, tally: Tally
) -> Iterator[Piece]:
    """Shuffle the rows of as many pieces as it takes to fill the window, again and again."""
    held: list[Rows] = []
    count = 0

    def shuffled() -> Piece:
        if not held:
            return Piece(None, count)
        tally.start()
        rows = join(held)
        held.clear()
        rng = np.random.default_rng([seed, epoch, int(rows["id"][0])])
        rows = take(rows, rng.permutation(len(rows["id"])))
        tally.lap("shuffle")
        return Piece(rows, count)

    for rows, planned in pieces:
        held += [rows] if rows else []
        count += planned
        if count >= window:
            yield shuffled()
            count = 0
    if count:
        yield shuffled()


def rebatch(pieces: Iterable[Piece], batch_size: int) -> Iterator[Batch]:
    """Cut at every `batch_size` planned rows, so a skipped sample shortens only its own batch.

    That keeps the number of batches, which ranks must agree on. Only a batch that spans pieces
    is copied.
    """
    held: list[Rows] = []
    room = batch_size
    for rows, planned in pieces:
        if rows and planned == room == batch_size:
            held.append(rows)
            rows = None  # a batch must be free for reuse as soon as its consumer drops it
            yield _flush(held)
            continue
        done, there = 0, len(rows["id"]) if rows else 0
        while done < planned:
            if rows and room == batch_size and there - done >= batch_size:
                count = (there - done) // batch_size
                yield from _cut(rows, done, count, batch_size)
                done += count * batch_size
                continue
            taken = min(room, planned - done)
            if rows and done < there:
                held.append({name: column[done : done + taken] for name, column in rows.items()})
            done, room = done + taken, room - taken
            if room == 0:
                room = batch_size
                if held:
                    yield _flush(held)
    if held:
        yield _flush(held)


def _cut(rows: Rows, start: int, count: int, size: int) -> Iterator[Batch]:
    """That many batches in a row, as views."""
    table = {name[len(COLUMN) :]: c for name, c in rows.items() if name.startswith(COLUMN)}
    others = [(name, column) for name, column in rows.items() if not name.startswith(COLUMN)]
    for at in range(start, start + count * size, size):
        span = slice(at, at + size)
        batch = {name: tensor(column[span]) for name, column in others}
        if table:
            batch["columns"] = Columns(table, span)
        yield batch


def _flush(held: list[Rows]) -> Batch:
    batch = as_batch(join(held))
    held.clear()
    return batch


def as_batch(rows: Rows) -> Batch:
    table = {name[len(COLUMN) :]: c for name, c in rows.items() if name.startswith(COLUMN)}
    batch = {name: tensor(column) for name, column in rows.items() if not name.startswith(COLUMN)}
    return batch | {"columns": Columns(table, slice(None))} if table else batch
