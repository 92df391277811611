"""Hand out one epoch's batches, or the rest of them, and keep count."""

import logging
import os
from typing import Any

import numpy as np

from dlexp.contracts import Batch
from dlexp.index import Array
from dlexp.input.dealing import Leg, Split, count_batches
from dlexp.input.warnings import refill_warning
from dlexp.runtime.secrets import redact
from dlexp.runtime.watchdog import Wait
from dlexp.tally import Tally
from dlexp.training.opening import GRACE_S, OpenInput
from dlexp.training.progress import Position

logger = logging.getLogger("dlexp")


class Pass:
    """One run of a rank's loader, from a position to the end of that epoch.

    Only batches that the caller has received count as consumed. A loader runs one pass at a time,
    so making a pass stops the one before it.
    """

    def __init__(
        self, opened: OpenInput, start: Position, rank: int, split: Split, most_steps: int | None
    ) -> None:
        self._opened, self._input = opened, opened.input
        self._epoch, self._rank, self._split = start.epoch, rank, split
        goes_on = bool(start.legs) and start.legs[-1].split == split
        self._legs = start.legs if goes_on else (*start.legs, Leg(split))
        self._room = None if most_steps is None else most_steps - start.steps
        """How many batches `steps_per_epoch` leaves to this pass."""
        opened.running.stop_delivery()
        self._input.check_unchanged()
        self._plan = self._input.plan_rest(self._epoch, self._legs, rank)
        self._steps_of_leg = self._count_steps_of_leg()
        self._tally = Tally()
        self._source = self._input.deliver(self._epoch, self._plan, self._tally)
        opened.running.delivery = self._source
        self._handed = self._rows = self._latest_rows = self._notices = 0
        self._passed = 0
        """How many planned batches are behind it: those handed out, and those lost between."""
        self._padded_by_id: Array | None = None
        self.is_complete = False

    def _count_steps_of_leg(self) -> float:
        """Rank 0 has the most batches, and ranks that are in step must agree on the end."""
        if self._input.iterable:
            return float("inf")
        rows = self._input.planner.rows_left(self._epoch, self._legs)
        return count_batches(rows, self._split, 0, self._input.sampler.elastic)

    @property
    def is_running(self) -> bool:
        """Whether the loader is still this pass's, and not taken by a newer one or closed."""
        return self._opened.running.delivery is self._source

    @property
    def skipped(self) -> list[tuple[int, str]]:
        return sorted(dict(self._tally.skipped).items())

    @property
    def repeated(self) -> list[int]:
        return self._plan.irregulars.repeated

    def position(self) -> Position:
        """Return the position after the last batch that was handed out."""
        *before, leg = self._legs
        lost = dict(leg.lost)
        if self._passed > self._handed:
            lost[self._rank] = lost.get(self._rank, 0) + self._passed - self._handed
        leg = Leg(leg.split, leg.steps + self._handed, tuple(lost.items()))
        reached = leg.passed(0) if leg.split.world == 1 else leg.steps
        if reached >= self._steps_of_leg or not self._has_room():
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

    def next_batch(self) -> Batch | None:
        """Return the next batch, or None at the end of the epoch."""
        if self.is_complete:
            return None
        batch = self._from_loader() if self._has_room() else None
        if batch is None:
            self._conclude()
            return None
        self._count(batch)
        # Trainers take `len()` batches and ask for no more, so the pass is concluded now.
        is_last = self._input.work.skip_bad and self._passed == self._plan.batches
        if not self._has_room() or (is_last and not self._input.iterable and self._is_drained()):
            self._conclude()
        self._say_news()
        return batch

    def _has_room(self) -> bool:
        return self._room is None or self._handed < self._room

    def _is_drained(self) -> bool:
        return self._from_loader() is None

    def _from_loader(self) -> Batch | None:
        if self._input.feed.times_out:
            return next(self._source, None)
        wait = Wait("the loader", self._input.experiment.stall_timeout_s, grace_s=GRACE_S)
        with self._opened.watchdog.guard(wait):
            return next(self._source, None)

    def _count(self, batch: Batch) -> None:
        while self._passed in self._plan.irregulars.lost:
            self._passed += 1
        self._handed, self._passed = self._handed + 1, self._passed + 1
        self._latest_rows = len(batch["id"])
        self._rows += self._latest_rows
        if (padded := self._plan.padded_ids) is not None and len(padded):
            ids: Any = batch["id"].tolist()
            self._padded_by_id = np.isin(ids, padded)

    def _say_news(self) -> None:
        """Say what first applies now, since an epoch may take days and the job may be killed."""
        if self._handed == 1:
            for note in self._input.feed.notes:
                self._opened.say(note)
        if len(self._tally.notices) > self._notices:
            notices = dict(self._tally.notices)
            self._notices = len(notices)
            for text, seen in notices.items():
                self._opened.say(seen.sentence(text, so_far=not self.is_complete), topic=text)
        if self._tally.skipped and not self.is_complete:
            first = self._tally.skipped[0][1]
            self._opened.say(f"Skipping bad samples. The first: {first}", topic="skipping")

    def _conclude(self) -> None:
        """Say what a whole pass left out or repeated, and check that its data held still."""
        rank_input = self._input
        self.stop()
        self.is_complete = True
        rank_input.check_unchanged()
        if self._opened.agreement:
            self._opened.agreement.check()
        if skipped := self.skipped:
            logger.warning("Skipped %d sample(s). First: %s", len(skipped), redact(skipped[0][1]))
        if repeated := self.repeated:
            logger.warning(refill_warning(len(repeated)))
        self._say_news()
        too_many = rank_input.audit == "count" and self._rows > rank_input.rows
        if rank_input.iterable and too_many and not self._plan.was_cut:
            self._opened.say(
                f"{self._rows:,} samples arrived, and this iterable dataset has "
                f"{rank_input.rows:,}. Each worker seems to read it all: shard it by "
                "get_worker_info()."
            )

    def stop(self) -> None:
        """Stop the loader's work for this pass."""
        if self.is_running and os.getpid() == self._opened.owner:
            self._opened.running.stop_delivery()
