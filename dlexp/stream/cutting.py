"""Cut pieces into batches."""

from collections.abc import Iterable, Iterator

from dlexp.columns import as_batch, batch_views, join, sliced
from dlexp.contracts import Batch, Piece, Rows, Stage


class Cut(Stage[Piece, Batch | None]):
    """The stage that gives a batch for every `batch_size` planned rows, or None if all were
    skipped.

    A skipped sample therefore shortens only its own batch, and the number of steps stays the same
    on all ranks. Only a batch that spans several pieces is copied.
    """

    def __init__(self, batch_size: int) -> None:
        self._size = self._room = batch_size
        self._held: list[Rows] = []

    def process(self, item: Piece) -> Iterable[Batch | None]:
        rows, planned = item
        if rows and planned == self._room == self._size:
            return [as_batch(rows)]
        return self._cut(rows, planned)

    def _cut(self, rows: Rows | None, planned: int) -> Iterator[Batch | None]:
        size, done, there = self._size, 0, len(rows["id"]) if rows else 0
        while done < planned:
            if rows and self._room == size and there - done >= size:
                stop = done + (there - done) // size * size
                yield from batch_views(rows, range(done, stop, size))
                done = stop
                continue
            taken = min(self._room, planned - done)
            if rows and done < there:
                self._held.append(sliced(rows, done, done + taken))
            done, self._room = done + taken, self._room - taken
            if self._room == 0:
                yield self._flush()

    def finish(self) -> Iterator[Batch | None]:
        if self._room < self._size:
            yield self._flush()

    def _flush(self) -> Batch | None:
        held, self._held, self._room = self._held, [], self._size
        return as_batch(join(held)) if held else None
