"""Tell a user's dataset's set-up from its steady rate, in a trial too short to dilute it."""

import math
from collections.abc import Generator
from contextlib import closing
from time import perf_counter

from dlexp.contracts import Batch
from dlexp.input.plan import Plan
from dlexp.tally import Tally

_STAGE = "dataset"


class SetupTime:
    """Of one epoch. Each worker's first batch may include opening files or loading a model.

    The batches after those show the steady rate, and set-up is what the epoch took beyond it.
    """

    def __init__(self, workers: int) -> None:
        self._first = max(workers, 1)
        self.seconds: float | None = None
        """Unknown unless each worker made a second batch."""

    def watch(
        self, batches: Generator[Batch, None, None], plan: Plan, tally: Tally
    ) -> Generator[Batch, None, None]:
        """Pass the batches on. The plan's time runs only from the end of the first ones."""
        began = settled = perf_counter()
        allowed_s, plan.deadline = plan.deadline - began, math.inf
        tables = (tally.seconds, tally.cpu_seconds, tally.blocked_seconds)
        count = rows = first_rows = 0
        with closing(batches):
            for batch in batches:
                count, rows = count + 1, rows + len(batch["id"])
                if count == self._first:
                    settled, first_rows = perf_counter(), rows
                    first_times = [table[_STAGE] for table in tables]
                elif count == 2 * self._first:
                    plan.deadline = settled + allowed_s
                yield batch
        if count < 2 * self._first:
            return
        scale = rows / (rows - first_rows)
        ended = perf_counter()
        self.seconds = max(ended - began - (ended - settled) * scale, 0)
        with_setup = tally.seconds[_STAGE]
        for table, first in zip(tables, first_times, strict=True):
            table[_STAGE] = min(table[_STAGE], (table[_STAGE] - first) * scale)
        tally.seconds["setup"] = with_setup - tally.seconds[_STAGE]
