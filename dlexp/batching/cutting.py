"""Shuffle decoded rows within a window, and cut them into batches."""

from collections.abc import Iterable, Iterator

import numpy as np

from dlexp.columns import Columns, join, take, tensor
from dlexp.contracts import COLUMN, Batch, Piece, Rows
from dlexp.index import Array
from dlexp.tally import Tally


def shuffled_places(seed: int, epoch: int, first_id: int, count: int) -> Array:
    """Return the order of a window's rows."""
    return np.random.default_rng([seed, epoch, first_id]).permutation(count)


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
        rows = take(rows, shuffled_places(seed, epoch, int(rows["id"][0]), len(rows["id"])))
        tally.lap("shuffle")
        return Piece(rows, count)

    for rows, planned in pieces:
        if rows:
            held.append(rows)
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
