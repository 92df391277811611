"""Arithmetic on runs of numbers. A *position* counts rows along some `Ranges`, from 0."""

from collections.abc import Iterable

import numpy as np

from dlexp.contracts import Ranges
from dlexp.index import Array


def span(start: int, stop: int) -> Ranges:
    """Return one run, or none if it is empty."""
    return runs(np.array([start]), np.array([stop]))


def runs(starts: Array, stops: Array) -> Ranges:
    """Return the runs that are not empty."""
    return Ranges(starts[stops > starts], stops[stops > starts])


def chained(parts: Iterable[Ranges]) -> Ranges:
    return Ranges(*(np.concatenate(edges) for edges in zip(*parts, strict=True)))


def merged(ranges: Ranges) -> Ranges:
    """Join each run to the one before it, if it goes on where that stops."""
    if not len(ranges.starts):
        return ranges
    breaks = ranges.starts[1:] != ranges.stops[:-1]
    return Ranges(ranges.starts[np.append(True, breaks)], ranges.stops[np.append(breaks, True)])


class Lookup:
    """An index over a `Ranges`, which finds the rows at given positions by binary search."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.edges: Array = np.append(0, (ranges.stops - ranges.starts).cumsum())
        """The position of each run's first row, and then the number of rows."""
        self.rows = int(self.edges[-1])

    def at(self, positions: Ranges) -> Ranges:
        """Return the rows at these positions. Two runs are never joined, so blocks stay apart."""
        first = self.edges.searchsorted(positions.starts, "right") - 1
        last = self.edges.searchsorted(positions.stops, "left")
        run = Ranges(first, last).ids()
        before = self.edges[run]
        starts = np.maximum(positions.starts.repeat(last - first), before)
        stops = np.minimum(positions.stops.repeat(last - first), self.edges[run + 1])
        shift = self.ranges.starts[run] - before
        return Ranges(starts + shift, stops + shift)
