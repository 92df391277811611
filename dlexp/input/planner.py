"""Make a rank's plan for an epoch, or for the rest of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from dlexp.contracts import Feed, Ranges, Sampler, Streamed, Work
from dlexp.errors import IncompatibleOptions
from dlexp.index import Array
from dlexp.input.dealing import Consecutive, Elastic, Leg, Split, shard
from dlexp.input.lazy import LazyOrder, LazyTasks
from dlexp.input.plan import Plan
from dlexp.input.ranges import Lookup, chained, ids_of, merged, span
from dlexp.input.windows import Windows, cuts_anywhere, window_edges
from dlexp.runtime.memory import BufferPool
from dlexp.seeding import derive


@dataclass
class Planner:
    """It knows the sampler and the source, and nothing of what has been delivered."""

    sampler: Sampler
    blocks: Ranges
    work: Work
    feed: Feed
    to_ids: Callable[[Array], Array]
    lazy_order: Callable[[int], LazyOrder | None]
    _latest: tuple[int, Lookup] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.arranges = self.feed.arranges and self.feed.ordered
        """Whether each row's place in the batches is the plan's to say."""
        self._pool = BufferPool(self.work.allocate, spare=2)
        self.mixes = self.work.window > 1 and not self.work.source.task_is_batch
        self.has_lanes = self.sampler.elastic and (self.mixes or not cuts_anywhere(self.work))
        if self.sampler.elastic:
            self._check_elastic()

    def _check_elastic(self) -> None:
        work = self.work
        if work.source.iterable:
            raise IncompatibleOptions("An iterable dataset shards itself: no sampler.elastic.")
        if (
            not self.feed.ordered
            or self.feed.audit != "ids"
            or (self.has_lanes and not self.arranges)
        ):
            raise IncompatibleOptions(
                "sampler.elastic needs a loader that keeps the sampler's order, and this one has "
                "an order of its own. Use loader=pipeline."
            )
        if work.source.streams and any(
            isinstance(task, Streamed) for task in Plan(self.blocks, work.source, 1)
        ):
            raise IncompatibleOptions(
                "sampler.elastic reads several blocks side by side, and these are so large that "
                "they are streamed. Raise dataset.stream_group_mb, or write smaller row groups."
            )

    def lane_warning(self, world: int) -> str | None:
        """Return a warning if ranks share lanes, and so read and decode the same windows."""
        if self.has_lanes and self.sampler.lanes % world:
            return (
                f"sampler.lanes={self.sampler.lanes} is no multiple of the {world} ranks, so "
                "several ranks read the same windows, each for its own rows of them."
            )
        return None

    def order(self, epoch: int) -> Lookup:
        if self._latest is None or self._latest[0] != epoch:
            if self.lazy_order(epoch):
                self._latest = epoch, Lookup(span(0, self.blocks.rows))
            else:
                order = self.sampler.order(self.blocks, self.work.seed, epoch)
                self._latest = epoch, Lookup(order)
        return self._latest[1]

    def rows_left(self, epoch: int, legs: Sequence[Leg]) -> int:
        """How many rows the last leg has for all ranks, from its start."""
        return self._dealer(self._padded(self.order(epoch), legs[0].split).rows, legs).rows

    def _padded(self, order: Lookup, first: Split) -> Lookup:
        """Padding is shuffled with its rank's last window, and so is a part of the order."""
        if self.sampler.elastic or not self.mixes or first.tail != "pad":
            return order
        every = span(0, order.rows)
        shares = (shard(every, rank, first.world, "pad") for rank in range(first.world))
        return Lookup(order.at(chained(shares)))

    def _dealer(self, rows: int, legs: Sequence[Leg]) -> Consecutive | Elastic:
        if self.sampler.elastic:
            return Elastic(rows, legs[:-1], self.sampler.lanes if self.has_lanes else 1)
        return Consecutive(rows, legs[:-1])

    def plan(self, epoch: int, legs: Sequence[Leg], rank: int) -> Plan:
        """Return what the rank has left of the last leg."""
        split, passed, work = legs[-1].split, legs[-1].passed(rank), self.work
        plain = self.order(epoch)
        order = self._padded(plain, legs[0].split)
        dealer = self._dealer(order.rows, legs)
        share = dealer.share(split, rank)
        positions = share.positions.cut(passed * split.batch_size, share.positions.rows)

        windows = None
        if self.arranges and (self.mixes or self.has_lanes):
            if isinstance(dealer, Elastic):  # its windows must not depend on the split
                lanes, batch_size = dealer.lanes, 1
            else:
                lanes, batch_size = (
                    dealer.lanes(order.rows, legs[0].split),
                    legs[0].split.batch_size,
                )
            edges = window_edges(order, lanes, positions, work, batch_size)
            windows = Windows.holding(positions, edges)

        read = merged(windows.spans) if windows else positions
        shuffled = self.lazy_order(epoch)
        lazy = LazyTasks(shuffled, work, split.batch_size) if shuffled else None
        plan = Plan(order.at(read), work.source, split.batch_size, rank=rank, lazy=lazy)
        to_ids = lazy.order.ids if lazy else self.to_ids
        plan.kept, plan.dropped, plan.first_step = positions.rows, share.dropped, passed
        plan.irregulars.padding.update(range(max(plan.kept - share.padding, 0), plan.kept))
        if self.sampler.repeats:
            plan.epoch_of_step = partial(_own_epoch, epoch, len(legs), rank)
        if not self.arranges:
            repeats = share.padding + Ranges(*(e.clip(min=plain.rows) for e in positions)).rows
            plan.padded_ids = to_ids(ids_of(plan.ranges.cut(plan.kept - repeats, plan.kept)))
        self._attach(plan, epoch, split, plain, windows)
        return plan

    def _attach(
        self, plan: Plan, epoch: int, split: Split, order: Lookup, windows: Windows | None
    ) -> None:
        """Give the plan what it needs while it is delivered. That imports torch."""
        from dlexp.input.arranging import Arrangement
        from dlexp.input.stand_ins import StandIns

        in_step = split.tail != "keep" or (self.sampler.elastic and split.world > 1)
        if self.work.skip_bad and in_step:
            plan.stand_in = StandIns(self.work, order, epoch, plan, split.batch_size)
        if self.arranges:
            to_ids = plan.lazy.order.ids if plan.lazy else self.to_ids
            plan.arrange = arrangement = Arrangement(
                self.work,
                epoch,
                plan,
                split.batch_size,
                to_ids,
                windows,
                order.rows,
                self._pool.take,
            )
            if windows and plan.kept and self.has_lanes:
                plan.interleaved = arrangement.due


def _own_epoch(*place: int) -> int:
    return derive(*place) >> 1
