"""Put the rows that a loader's workers return in the places that the plan has for them.

A row's place decides its batch. It depends on neither the loader nor the point at which the pass
began, which is what lets a resumed pass give the very batches of an uninterrupted one.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dlexp.batching.cutting import shuffled_places
from dlexp.columns import gather, join
from dlexp.contracts import Allocate, Piece, Ranges, Rows, Work
from dlexp.index import Array
from dlexp.input.plan import Plan
from dlexp.input.ranges import Lookup, ids_of, span
from dlexp.input.windows import Windows
from dlexp.tally import Tally


class _Window(NamedTuple):
    """A window after its shuffle. The places of skipped rows are its last."""

    rows: Rows | None
    planned: int
    padding: list[int]


@dataclass(frozen=True)
class Arrangement:
    """One pass's `Arranged.arrange`. It runs in the thread that cuts the batches."""

    work: Work
    epoch: int
    plan: Plan
    batch_size: int
    to_ids: Callable[[Array], Array]
    windows: Windows | None
    samples: int
    """The order's length. Positions from there on are padding."""
    memory: Allocate
    """For shuffled windows."""

    def __call__(self, pieces: Iterable[Piece], tally: Tally) -> Iterator[Piece]:
        placed = iter(pieces)
        if self.work.skip_bad:
            placed = self._with_holes(placed)
        if self.windows:
            placed = self._from_windows(placed, self.windows, tally)
        if self.work.skip_bad:
            placed = self._with_stand_ins(placed, tally)
        return placed

    def _with_holes(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """Split each piece that lacks rows into pieces that have all of theirs, or none."""
        read, at = Lookup(self.plan.ranges), 0
        for rows, planned in pieces:
            if not rows or len(rows["id"]) == planned:
                parts = [Piece(rows, planned)]
            else:
                due = self.to_ids(ids_of(read.at(span(at, at + planned))))
                parts = self._split(rows, _present(due.tolist(), rows["id"].tolist()), at)
            at += planned
            del rows  # a batch must be free for reuse as soon as its consumer drops it
            while parts:
                yield parts.pop(0)

    def _split(self, rows: Rows, present: Array, at: int) -> list[Piece]:
        edges = [0, *(np.flatnonzero(np.diff(present)) + 1).tolist(), len(present)]
        if self.windows is None and at % self.batch_size + len(present) <= self.batch_size:
            # It is all in one batch, which may be a user's own and impossible to split.
            holes = [range(at + a, at + b) for a, b in pairwise(edges) if not present[a]]
            self.plan.irregulars.holes.extend(holes)
            return [Piece(rows, len(present))]
        parts, done = [], 0
        for start, stop in pairwise(edges):
            count = stop - start if present[start] else 0
            parts.append(Piece(_slice(rows, done, done + count), stop - start))
            done += count
        return parts

    def _from_windows(
        self, pieces: Iterator[Piece], windows: Windows, tally: Tally
    ) -> Iterator[Piece]:
        reader, opened, delivered = _Reader(pieces), 0, 0
        held: dict[int, _Window] = {}
        for number, start, stop, is_last in windows:
            if number == opened:
                first, end = (edge.item(number) for edge in windows.spans)
                held[number] = self._shuffled(reader.take(end - first), first, tally)
                opened += 1
            window = held.pop(number) if is_last else held[number]
            stop = min(stop, window.planned)  # less only once `duration_s` has ended the reading
            if stop <= start:
                if reader.ended and not any(other.planned for other in held.values()):
                    return
                continue
            padding = (delivered + at - start for at in window.padding if start <= at < stop)
            self.plan.irregulars.padding.update(padding)
            delivered += stop - start
            there = min(max(len(window.rows["id"]) if window.rows else 0, start), stop)
            if window.rows and there > start:
                yield Piece(_slice(window.rows, start, there), there - start)
            if stop > there:
                yield Piece(None, stop - there)
            del window
        reader.take(1)  # the loader gathers its workers' counts when it is asked past the end

    def _shuffled(self, parts: list[Piece], first: int, tally: Tally) -> _Window:
        planned = sum(part.planned for part in parts)
        if not any(part.rows for part in parts):
            return _Window(None, planned, [])
        tally.start()
        present = np.repeat([bool(part.rows) for part in parts], [part.planned for part in parts])
        filled = [part.rows for part in parts if part.rows]
        parts.clear()
        places = self._places(int(filled[0]["id"][0]), sum(len(rows["id"]) for rows in filled))
        rows = gather(filled, places, self.memory) if self.work.window > 1 else join(filled)
        padding = []
        if first + planned > self.samples:
            positions = first + np.flatnonzero(present)[places]
            padding = np.flatnonzero(positions >= self.samples).tolist()
        tally.lap("shuffle")
        return _Window(rows, planned, padding)

    def _places(self, first_id: int, count: int) -> Array:
        if self.work.window > 1:
            return shuffled_places(self.work.seed, self.epoch, first_id, count)
        return np.arange(count)

    def _with_stand_ins(self, pieces: Iterator[Piece], tally: Tally) -> Iterator[Piece]:
        """Find the batches that lie wholly in a hole. Fill them, or note that they are lost."""
        plan, size = self.plan, self.batch_size
        at = passed = 0  # the rows from `passed` to `at` are a hole that is still held back
        for piece in pieces:
            if piece.rows:
                if passed < at:
                    yield Piece(None, at - passed)
                passed = at = at + piece.planned
                whole = [piece]
                del piece
                yield whole.pop()
                continue
            plan.irregulars.holes.append(range(at, at + piece.planned))
            at += piece.planned
            for step in range(-(-passed // size), plan.batches):
                start, stop = step * size, min((step + 1) * size, plan.kept)
                if stop > at:
                    break
                if passed < start:
                    yield Piece(None, start - passed)
                passed = stop
                if plan.stand_in:
                    yield plan.stand_in(step, stop - start, tally)
                else:
                    plan.irregulars.lost.add(step)
                    yield Piece(None, stop - start)
        if passed < at:
            yield Piece(None, at - passed)

    def due(self, skipped: Array) -> Array:
        """Return the ids at the rank's positions, skipped ones included, without any data."""
        assert self.windows is not None
        read, at, shuffled = Lookup(self.plan.ranges), 0, []
        sizes = self.windows.spans.stops - self.windows.spans.starts
        for size in sizes.tolist():
            ids = self.to_ids(ids_of(read.at(span(at, at + size))))
            bad = np.isin(ids, skipped)
            good = ids[~bad]
            shuffled += [
                good[self._places(int(good[0]), len(good))] if len(good) else good,
                ids[bad],
            ]
            at += size
        shift = (sizes.cumsum() - sizes - self.windows.spans.starts)[self.windows.numbers]
        starts, stops = self.windows.segments
        due: Array = np.concatenate(shuffled)[ids_of(Ranges(starts + shift, stops + shift))]
        return due


class _Reader:
    """Takes a given number of planned rows from pieces that have all of theirs, or none."""

    def __init__(self, pieces: Iterator[Piece]) -> None:
        self._pieces = pieces
        self._rest: Piece | None = None
        self.ended = False

    def take(self, count: int) -> list[Piece]:
        parts = []
        while count:
            piece, self._rest = self._rest or next(self._pieces, None), None
            if piece is None:
                self.ended = True
                break
            rows, planned = piece
            if planned > count:
                self._rest = Piece(rows and _slice(rows, count, planned), planned - count)
                piece = Piece(rows and _slice(rows, 0, count), count)
            parts.append(piece)
            count -= piece.planned
        return parts


def _slice(rows: Rows, start: int, stop: int) -> Rows | None:
    if start == stop:
        return None
    return {name: column[start:stop] for name, column in rows.items()}


def _present(due: list[int], arrived: list[int]) -> Array:
    """Return which of the due ids arrived. They arrive in their order."""
    present, found = np.zeros(len(due), bool), 0
    for place, sample in enumerate(due):
        if found < len(arrived) and arrived[found] == sample:
            present[place] = True
            found += 1
    return present
