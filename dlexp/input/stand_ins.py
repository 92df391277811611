"""Choose samples to repeat, in place of a batch that `on_error=skip` lost whole.

Ranks that exchange gradients hang unless all take as many steps. A stand-in takes the lost batch's
own step, and depends on nothing that came before, so that a resumed pass finds the same one.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from dlexp.columns import take
from dlexp.contracts import Piece, Ranges, Rows, Work
from dlexp.errors import DlexpError
from dlexp.input.plan import Plan
from dlexp.input.ranges import Lookup, span
from dlexp.input.windows import cuts_anywhere
from dlexp.loaders.batcher import with_streams
from dlexp.loaders.tasks import run, unpack
from dlexp.seeding import derive
from dlexp.tally import Tally


class StandIns:
    """Loads them in the thread that asks. Consecutive steps get consecutive rows of the order."""

    def __init__(self, work: Work, order: Lookup, epoch: int, plan: Plan, batch_size: int) -> None:
        self._work = replace(work, stays_here=True, workers=0) if work.by_value else work
        self._order, self._epoch, self._plan = order, epoch, plan
        self._batch_size = batch_size
        self._shift = derive(work.seed, epoch, plan.rank)
        self._bad: set[tuple[int, int]] = set()
        self._latest: tuple[tuple[int, int], Rows] | None = None
        self._reason = ""

    def __call__(self, step: int, size: int, tally: Tally) -> Piece:
        position = self._shift + (self._plan.first_step + step) * self._batch_size
        for stretch in self._stretches(position % self._order.rows, size):
            if rows := self._rows(stretch, tally):
                if not cuts_anywhere(self._work):
                    count = len(rows["id"])
                    rows = take(rows, (position + np.arange(min(size, count))) % count)
                self._plan.irregulars.stand_ins[step] = np.array(rows["id"].tolist(), np.int64)
                return Piece(rows, size)
        raise DlexpError(f"Every sample was skipped. The first: {self._reason}")

    def _stretches(self, position: int, size: int) -> Iterator[tuple[int, int]]:
        """Yield all of the order from a position on: in batches, or in blocks that decode whole."""
        edges = self._order.edges
        if cuts_anywhere(self._work):
            edges = np.append(np.arange(0, self._order.rows, size), self._order.rows)
        first, count = int(edges.searchsorted(position, "right")) - 1, len(edges) - 1
        for number in range(first, first + count):
            yield edges.item(number % count), edges.item(number % count + 1)

    def _rows(self, stretch: tuple[int, int], total: Tally) -> Rows | None:
        if stretch in self._bad:
            return None
        if self._latest and self._latest[0] == stretch:
            return self._latest[1]
        rows = self._load(self._order.at(span(*stretch)), total)
        if rows is None:
            self._bad.add(stretch)
        elif not cuts_anywhere(self._work):
            self._latest = stretch, rows
        return rows

    def _load(self, ranges: Ranges, total: Tally) -> Rows | None:
        tally = Tally()
        tasks = list(Plan(ranges, self._work.source, ranges.rows, lazy=self._plan.lazy))
        piece = unpack(run(self._work, self._epoch, tasks), tally)
        with closing(with_streams([piece], self._work, tally, self._epoch)) as pieces:
            rows = next(pieces).rows  # of a streamed block, only its start
        if tally.skipped:
            self._reason = self._reason or tally.skipped[0][1]
        tally.skipped.clear()  # the rank that they belong to reports them
        total.add(tally)
        return rows
