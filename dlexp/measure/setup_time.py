"""Separate the set-up time of a user's Dataset from its steady rate, in a short trial."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing
from time import perf_counter
from typing import TYPE_CHECKING

from dlexp.contracts import Batch
from dlexp.tally import Tally

if TYPE_CHECKING:  # the stream imports torch, which the supervising process must not
    from dlexp.stream.stream import Chain

_STAGE = "dataset"


class SetupTime:
    """An estimate of the time that a user's Dataset spends on set-up within one epoch.

    Each worker's first batch may include opening files or loading a model, which would dominate a
    short trial. The later batches show the steady rate, and the set-up time is what the epoch took
    beyond that rate.
    """

    def __init__(self, workers: int) -> None:
        self._first = max(workers, 1)
        self.seconds: float | None = None
        """The set-up time. It is None unless there were at least two batches for each worker."""

    def watch(
        self, batches: Generator[Batch, None, None], chain: Chain, tally: Tally
    ) -> Generator[Batch, None, None]:
        """Yield the batches, and afterwards move the set-up time to its own stage in the tally.

        The plan's time limit is restarted from the end of the workers' first batches.
        """
        began = settled = perf_counter()
        allowed_s, chain.deadline = chain.deadline - began, math.inf
        tables = (tally.seconds, tally.cpu_seconds, tally.blocked_seconds)
        count = rows = first_rows = 0
        with closing(batches):
            for batch in batches:
                count, rows = count + 1, rows + len(batch["id"])
                if count == self._first:
                    settled, first_rows = perf_counter(), rows
                    first_times = [table[_STAGE] for table in tables]
                elif count == 2 * self._first:
                    chain.deadline = settled + allowed_s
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
