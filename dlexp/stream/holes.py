"""Keep the places of skipped samples, so that a skip moves no other sample to another batch."""

from itertools import pairwise

import numpy as np

from dlexp.columns import sliced
from dlexp.contracts import Piece, Rows, Stage
from dlexp.index import Array
from dlexp.order.plan import Plan
from dlexp.stream.stages import StreamLog


class MarkHoles(Stage[Piece, Piece]):
    """The stage that splits each piece with skipped samples into complete pieces and holes.

    A hole is a `Piece` without rows. The stage finds the missing ids by comparing with the plan.
    """

    def __init__(self, plan: Plan, log: StreamLog) -> None:
        self._plan = plan
        # A window shuffle moves the holes, and so it logs their final places itself.
        self._holes = [] if plan.windows else log.holes
        self._at = 0

    def process(self, item: Piece) -> list[Piece]:
        rows, planned = item
        at, self._at = self._at, self._at + planned
        if not rows:
            self._holes.append(range(at, at + planned))
        elif len(rows["id"]) < planned:
            due = self._plan.ids(at, at + planned)
            return self._split(rows, _present(due.tolist(), rows["id"].tolist()), at)
        return [item]

    def _split(self, rows: Rows, present: Array, at: int) -> list[Piece]:
        edges = [0, *(np.flatnonzero(np.diff(present)) + 1).tolist(), len(present)]
        self._holes += [range(at + a, at + b) for a, b in pairwise(edges) if not present[a]]
        size = self._plan.batch_size
        if not self._plan.windows and at % size + len(present) <= size:
            # The piece lies within one batch, which a user's code may have collated already.
            return [Piece(rows, len(present))]
        parts, done = [], 0
        for start, stop in pairwise(edges):
            count = stop - start if present[start] else 0
            parts.append(Piece(sliced(rows, done, done + count) if count else None, stop - start))
            done += count
        return parts


def _present(due: list[int], arrived: list[int]) -> Array:
    """Return a mask of the due ids that arrived. Ids arrive in the order in which they are due."""
    present, found = np.zeros(len(due), bool), 0
    for place, sample in enumerate(due):
        if found < len(arrived) and arrived[found] == sample:
            present[place] = True
            found += 1
    return present
