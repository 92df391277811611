"""Open an experiment's parts and connect them."""

import re
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from dlexp.contracts import (
    Batch,
    Context,
    Experiment,
    Port,
    Ranges,
    Samples,
    Shuffling,
    Source,
    Store,
    Work,
    as_source,
)
from dlexp.contracts.versions import Versions
from dlexp.errors import IncompatibleOptions, UsageError
from dlexp.index import Array, Index
from dlexp.input.dealing import Leg, Split, count_batches, share_size
from dlexp.input.lazy import LazyOrder, LazyTasks
from dlexp.input.plan import Plan, select
from dlexp.input.planner import Planner
from dlexp.input.ranges import chained, ids_of
from dlexp.input.subset import RandomRows
from dlexp.runtime.patience import Pulse
from dlexp.seeding import seeded_globals
from dlexp.seeding.permutation import Permutation
from dlexp.tally import Tally


@dataclass(frozen=True)
class Opening:
    """What depends on where the input is opened."""

    announce: Callable[[str], None] = lambda what: None
    """Is told what start-up waits for next."""
    scratch: str | None = None
    """A folder for the workers' temporary files."""
    listed_here: bool = True
    """False on a node that got its index from another, whose copies have other times."""
    in_trainer: bool = True
    """True in a user's own process, where the Dataset or transform may change between passes."""


class RankInput:
    """One rank's open source, loader and device.

    For each epoch, `plan` says which ids are due, and `deliver` yields their batches.
    """

    def __init__(
        self, experiment: Experiment, store: Store, index: Index, port: Port, opening: Opening
    ) -> None:
        dataset, loader = experiment.dataset, experiment.loader
        self.experiment, self.store, self.port = experiment, store, port
        opening.announce(dataset.own_code or "the dataset")
        # The same seed on every rank, so that a factory's random split is the same on all.
        with seeded_globals(experiment.seed):
            context = Context(experiment.seed, loader.prefers, experiment.sampler, port.name)
            opened = dataset.open(index, context)
        source = as_source(opened)
        self.ids = int(source.blocks().stops.max())
        self.source, self.blocks = self._limited(source)
        self.rows = self.blocks.rows
        self.iterable = source.iterable
        if self.iterable and (experiment.sampler.shuffles or dataset.subset == "random"):
            raise IncompatibleOptions(
                "An iterable dataset has its own order. Use sampler=sequential."
            )
        if loader.drop_last and self.rows < loader.batch_size:
            raise UsageError(
                f"loader.drop_last leaves no batch: {self.rows} samples are fewer than "
                f"loader.batch_size={loader.batch_size}."
            )
        one_by_one = (
            source.divisible or source.task_is_batch or self.rows == len(self.blocks.starts)
        )
        labels = source.sample_labels
        self.sampler = experiment.sampler.fitted(Samples(self.ids, self.blocks, one_by_one, labels))
        self.reads_singly = source.reads_singly
        self.is_lazy = self.lazy_order(0) is not None
        self.finish = dataset.on_device(opened, port)
        opening.announce("the storage")
        store.preload()
        window = dataset.window
        if source.usual_window is not None:
            window = min(window, source.usual_window)
        work = Work(
            source=self.source,
            store=store,
            allocate=port.allocate,
            skip_bad=experiment.on_error == "skip",
            stall_timeout_s=experiment.stall_timeout_s,
            samples=self.rows,
            delay_s=experiment.storage.delay_ms / 1000,
            grouped=self.rows > len(self.blocks.starts),
            window=0 if self.is_lazy else self.sampler.mixing(self.blocks, window),
            seed=experiment.seed,
            profile=experiment.profile,
            device=port.name,
            own_code=dataset.own_code is not None if source.own_code is None else source.own_code,
            versions=Versions.of(index, store, opening.listed_here),
            scratch=opening.scratch,
            workers=loader.workers,
            limited=self.rows < source.blocks().rows,
            by_value=dataset.own_code is not None,
            script_names=tuple(re.findall(r"__main__\.(\w+)", repr(dataset))),
            changeable=opening.in_trainer and dataset.own_code is not None,
            pulse=Pulse(opening.scratch),
        )
        opening.announce("the loader")
        self.audit: str = "ids"  # until the loader says, since `adapt` may plan
        self.work = work  # for `adapt`, which may plan
        self.work = self.adapt(work)
        self.feed = loader.open(self.work)
        self.audit = self.feed.audit
        self.iterable = self.iterable or self.feed.shards_itself
        self.planner = Planner(
            self.sampler, self.blocks, self.work, self.feed, self.to_ids, self.lazy_order
        )

    def _limited(self, source: Source) -> tuple[Source, Ranges]:
        """The source and its blocks, within `dataset.limit`."""
        experiment, dataset, every = self.experiment, self.experiment.dataset, source.blocks()
        large_blocks = every.rows > len(every.starts) and not source.divisible
        drawn = dataset.subset == "random" and experiment.form == "tasks"
        if drawn and source.reads_singly:  # `lazy_order` draws them
            return source, every.cut(0, dataset.limit or every.rows)
        if drawn and large_blocks and dataset.limit and dataset.limit < every.rows:
            subset = RandomRows(source, dataset.limit, experiment.seed)
            return subset, subset.blocks()
        return source, select(every, dataset.limit, dataset.subset, experiment.seed)

    def lazy_order(self, epoch: int) -> LazyOrder | None:
        """Return the epoch's order, if it is one of single samples that is never listed."""
        experiment, steps = self.experiment, []
        if not self.reads_singly:
            return None
        if shuffled := self.sampler.lazy_order(self.rows, experiment.seed, epoch):
            steps.append((shuffled, self.rows))
        if experiment.dataset.subset == "random" and self.rows < self.ids:
            steps.append((Permutation(self.ids, experiment.seed, 0), self.ids))
        return LazyOrder(steps) if steps else None

    def lazy_tasks(self, epoch: int) -> LazyTasks | None:
        order = self.lazy_order(epoch)
        return LazyTasks(order, self.work, self.experiment.loader.batch_size) if order else None

    def adapt(self, work: Work) -> Work:
        """Return the work that the loader is given. A probe swaps a stage of it for a stand-in."""
        return work

    def reopen(self, scratch: str) -> None:
        """Open the loader again in a forked process, which must not use its parent's threads."""
        if self.feed.has_worker_processes:
            raise UsageError(
                "This process was forked after the loader had started its worker processes, which "
                "belong to the parent. Open the batches after the fork, or fork before any pass."
            )
        self.work = replace(self.work, scratch=scratch)
        self.feed = self.experiment.loader.open(self.work)
        self.planner = replace(self.planner, work=self.work, feed=self.feed)

    def split(self, world: int, auto_tail: str) -> Split:
        loader, tail = self.experiment.loader, self.sampler.tail
        return Split(
            world, loader.batch_size, auto_tail if tail == "auto" else tail, loader.drop_last
        )

    def epoch_rows(self, epoch: int) -> int:
        """How many samples the epoch has for all ranks, padding apart."""
        return self.rows if self.sampler.permutes else self.planner.order(epoch).rows

    def count_batches(self, epoch: int, rank: int, split: Split) -> int:
        """How many batches the rank has in the whole epoch. An epoch without any is refused."""
        if split.world > 1 and self.audit != "ids":
            raise IncompatibleOptions(
                "This loader reads the rows in its own order, and cannot shard them."
            )
        rows, elastic = self.epoch_rows(epoch), self.sampler.elastic
        if not count_batches(rows, split, 0, elastic):
            some = share_size(rows, 0, split.world, split.tail)
            key = "loader.drop_last" if some else "sampler.tail=drop"
            raise UsageError(f"{key} leaves no batch of {rows} samples for {split.world} ranks.")
        return count_batches(rows, split, rank, elastic)

    def plan(self, epoch: int, rank: int = 0, world: int = 1, auto_tail: str = "keep") -> Plan:
        """Return the rank's whole epoch."""
        return self.plan_rest(epoch, [Leg(self.split(world, auto_tail))], rank)

    def plan_rest(self, epoch: int, legs: Sequence[Leg], rank: int) -> Plan:
        """Return what the rank has left of an epoch that has come this far."""
        if self.iterable:
            return self.plan_all(rank, legs[-1].split.world)
        self.count_batches(epoch, rank, legs[-1].split)
        return self.planner.plan(epoch, legs, rank)

    def plan_all(self, rank: int, world: int) -> Plan:
        """Return the plan of a dataset or loader that shards itself."""
        plan = Plan(self.blocks, self.source, self.experiment.loader.batch_size, rank=rank)
        plan.world = world
        return plan

    def to_ids(self, places: Array) -> Array:
        """The ids of a plan's rows. They differ only in a subset of a table's rows."""
        return self.source.ids[places] if isinstance(self.source, RandomRows) else places

    def due(self, plan: Plan, skipped: list[int]) -> tuple[Ranges, list[int]]:
        """Return the ids that must have arrived or been skipped, and the skipped among them.

        Each is due as often as it is named.
        """
        ranges = plan.due()
        if plan.lazy:  # its audit is of positions
            again = plan.lazy.order.positions(np.array(plan.irregulars.repeated, np.int64))
            return chained([ranges, Ranges(again, again + 1)]), skipped
        if plan.interleaved:  # its windows hold other ranks' rows too, skipped ones included
            ids = plan.interleaved(np.array(skipped, np.int64))
            ranges, skipped = Ranges(ids, ids + 1), ids[np.isin(ids, skipped)].tolist()
        elif isinstance(self.source, RandomRows):
            ids = self.to_ids(ids_of(ranges))
            ranges = Ranges(ids, ids + 1)
        again = np.array(plan.irregulars.repeated, np.int64)
        return chained([ranges, Ranges(again, again + 1)]), skipped

    def check_unchanged(self) -> None:
        """Refuse to go on if a file that was indexed from its content has changed since."""
        checked_as_read = self.experiment.form == "tasks" and not self.feed.elsewhere
        if not (checked_as_read and self.work.skip_bad):
            self.work.versions.check_store(self.store)

    def load(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        """The batches on the host. Nothing starts until the first is asked for."""
        self.work.generators.forget()
        if self.work.changeable:
            self.source.follow_changes()
        if plan.stand_in and not plan.arrange:
            return self._refilled(epoch, plan, tally)
        return self.feed.batches(epoch, plan, tally)

    def _refilled(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        """For a loader that places rows in its own way: the stand-ins follow its last batch."""
        from dlexp.batching import batching_of  # it imports torch

        assert plan.stand_in is not None
        size, count = self.experiment.loader.batch_size, 0
        with closing(self.feed.batches(epoch, plan, tally)) as batches:
            for batch in batches:
                count += 1
                yield batch
                del batch  # its memory must be free for reuse once the trainer drops it
        if tally.skipped and not plan.was_cut:
            pieces = (plan.stand_in(step, size, tally) for step in range(count, plan.batches))
            unshuffled = Shuffling(0, self.work.seed, epoch)
            yield from batching_of(self.work.source).batches(pieces, size, unshuffled, tally)

    def deliver(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        """The batches on the device. Nothing starts until the first is asked for."""
        with closing(self.load(epoch, plan, tally)) as batches:
            yield from self.port.feed(batches, tally, self.finish)

    def close(self) -> None:
        self.feed.close()
