"""Choose and load the samples that replace a batch of which `on_error=skip` has left nothing.

A replacement depends only on the lost batch's step, and on nothing that came before it. A resumed
pass therefore finds the same one.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dlexp.columns import take
from dlexp.contracts import Ranges, Rows, Work
from dlexp.errors import DlexpError
from dlexp.loaders.streaming import with_streams
from dlexp.loaders.tasks import run, unpack
from dlexp.order.issuing import PlannedTasks
from dlexp.order.plan import Plan
from dlexp.order.ranges import Lookup, span
from dlexp.order.windows import cuts_anywhere
from dlexp.seeding import derive
from dlexp.tally import Tally


class Replacements:
    """A callable that loads the replacement rows for a step, in the calling thread.

    Consecutive steps get consecutive rows of the epoch's order.
    """

    def __init__(self, plan: Plan, order: Lookup, work: Work) -> None:
        self._work = replace(work, stays_here=True, workers=0) if work.by_value else work
        self._plan, self._order = plan, order
        self._shift = derive(work.seed, plan.epoch, plan.rank)
        self._bad: set[tuple[int, int]] = set()
        self._latest: tuple[tuple[int, int], Rows] | None = None
        self._reason = ""

    def __call__(self, step: int, size: int, tally: Tally) -> Rows:
        position = self._shift + (self._plan.first_step + step) * self._plan.batch_size
        for stretch in self._stretches(position % self._order.rows, size):
            if rows := self._rows(stretch, tally):
                if cuts_anywhere(self._work):
                    return rows
                count = len(rows["id"])
                return take(rows, (position + np.arange(min(size, count))) % count)
        raise DlexpError(f"Every sample was skipped. The first: {self._reason}")

    def _stretches(self, position: int, size: int) -> Iterator[tuple[int, int]]:
        """Yield the whole order from a position on, in batches or in blocks that decode whole."""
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
        tally, work, epoch = Tally(), self._work, self._plan.epoch
        tasks = list(PlannedTasks(Plan(ranges, ranges.rows, lazy=self._plan.lazy), work))
        piece = unpack(run(work, epoch, tasks), tally)
        # Only the start of a streamed block is taken. Dropping the iterator stops the streaming.
        rows = next(iter(with_streams([piece], work, tally, epoch))).rows
        if tally.skipped:
            self._reason = self._reason or tally.skipped[0][1]
        tally.skipped.clear()  # the rank that these samples belong to reports them
        total.add(tally)
        return rows
