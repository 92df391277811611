"""Hand out one epoch's batches, or the rest of them, and keep count."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from dlexp.contracts import Batch
from dlexp.errors import DlexpError, UsageError
from dlexp.index import Array
from dlexp.input.dealing import Leg, Split, count_batches
from dlexp.input.warnings import refill_warning
from dlexp.secrets import masked_errors, redact
from dlexp.seeding import global_states
from dlexp.tally import Tally
from dlexp.training.opening import GRACE_S, OpenInput
from dlexp.training.state import Position
from dlexp.watchdog import Wait

logger = logging.getLogger("dlexp")

SUPERSEDED = "This pass was ended by a newer pass, by loading a state, or by closing the batches."


class Pass:
    """One pass of one rank. Only batches that the caller has received count as consumed."""

    def __init__(self, opened: OpenInput, start: Position, rank: int, split: Split) -> None:
        self._opened, self._input = opened, opened.input
        self._epoch, self._rank, self._split = start.epoch, rank, split
        goes_on = bool(start.legs) and start.legs[-1].split == split
        self._legs = start.legs if goes_on else (*start.legs, Leg(split))
        self._plan = self._input.plan_rest(self._epoch, self._legs, rank)
        self._tally = Tally()
        self._source = self._input.deliver(self._epoch, self._plan, self._tally)
        self._handed = 0
        self._passed = 0
        """How many planned batches are behind it: those handed out, and those lost between."""
        self._latest_rows = 0
        self._padded_by_id: Array | None = None
        self._exhausted = self._superseded = False
        self.skipped: list[tuple[int, str]] | None = None
        """None until the pass is complete."""
        self.repeated: list[int] = []

    def position(self) -> Position:
        *before, leg = self._legs
        lost = dict(leg.lost)
        if self._passed > self._handed:
            lost[self._rank] = lost.get(self._rank, 0) + self._passed - self._handed
        leg = Leg(leg.split, leg.steps + self._handed, tuple(lost.items()))
        # Rank 0 has the most batches, and ranks that are in step must agree on the end.
        rows = self._input.planner.rows_left(self._epoch, self._legs)
        steps = count_batches(rows, leg.split, 0, self._input.sampler.elastic)
        reached = leg.passed(0) if leg.split.world == 1 else leg.steps
        if self._exhausted or reached >= steps:
            return Position(self._epoch, ended=True)
        return Position(self._epoch, (*before, leg) if leg.steps else tuple(before))

    def padding(self) -> Array:
        """Return which rows of the latest batch are repeats."""
        if not self._handed:
            return np.zeros(0, bool)
        irregulars, step = self._plan.irregulars, self._passed - 1
        if self._padded_by_id is not None and step not in irregulars.stand_ins:
            return self._padded_by_id
        return irregulars.mask(step, self._latest_rows, self._split.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        owner, rows = self._opened.owner, 0
        try:
            with masked_errors():
                self._input.check_unchanged()
                batch = self._first()
                while batch is not None:
                    self._count(batch)
                    rows += self._latest_rows
                    # Trainers take `len()` batches and ask for no more, so they are told now.
                    last = self._input.work.skip_bad and self._passed == self._plan.batches
                    if last and not self._input.iterable and self._next() is None:
                        self._conclude(rows)
                        yield batch
                        self._exhausted = True
                        return
                    yield batch
                    del batch
                    if os.getpid() != owner:
                        raise UsageError("This pass began before a fork. Start a new one here.")
                    batch = self._next()
                if self._superseded:  # never let that look like the end of an epoch
                    raise DlexpError(SUPERSEDED)
                self._conclude(rows)
                self._exhausted = True
        finally:
            if os.getpid() == owner:
                self._source.close()
                self._say_notices()  # trainers often leave a pass before its end

    def _count(self, batch: Batch) -> None:
        while self._passed in self._plan.irregulars.lost:
            self._passed += 1
        self._handed, self._passed = self._handed + 1, self._passed + 1
        self._latest_rows = len(batch["id"])
        if (padded := self._plan.padded_ids) is not None and len(padded):
            ids: Any = batch["id"].tolist()
            self._padded_by_id = np.isin(ids, padded)

    def _first(self) -> Batch | None:
        """The trainer waits for this one, so any draw meanwhile is by the loader's threads."""
        if not self._input.work.own_code:
            return self._next()
        before = global_states()
        batch = self._next()
        if shared := [name for name, state in global_states().items() if state != before[name]]:
            self._opened.say(
                f"{self._input.experiment.dataset.own_code} draws from the global generator of "
                f"{' and '.join(shared)}, which the loader's threads share with your program. "
                "`seed` does not reach it, and ranks that you seed alike will augment alike. "
                "Workers in processes have their own: use loader=torch, or loader.processes=auto."
            )
        return batch

    def _next(self) -> Batch | None:
        if self._input.feed.times_out:
            return next(self._source, None)
        wait = Wait("the loader", self._input.experiment.stall_timeout_s, grace_s=GRACE_S)
        with self._opened.watchdog.guard(wait):
            return next(self._source, None)

    def _conclude(self, rows: int) -> None:
        """Say what a whole pass left out or repeated, and check that its data held still."""
        rank_input = self._input
        rank_input.check_unchanged()
        self._opened.check_agreement()
        self.skipped = sorted(dict(self._tally.skipped).items())
        self.repeated = self._plan.irregulars.repeated
        if self.skipped:
            first = redact(self.skipped[0][1])
            logger.warning("Skipped %d sample(s). First: %s", len(self.skipped), first)
        if self.repeated:
            logger.warning(refill_warning(len(self.repeated)))
        self._say_notices()
        too_many = rank_input.audit == "count" and rows > rank_input.rows
        if rank_input.iterable and too_many and not self._plan.was_cut:
            self._opened.say(
                f"{rows:,} samples arrived, and this iterable dataset has {rank_input.rows:,}. "
                "Each worker seems to read it all: shard it by get_worker_info()."
            )

    def _say_notices(self) -> None:
        for text, seen in self._tally.notices.items():
            if text not in self._opened.said:
                self._opened.said.add(text)
                self._opened.say(seen.sentence(text))

    def end(self) -> None:
        """Stop the loader's work. Whoever still iterates gets an error."""
        self._superseded = True
        self._source.close()
