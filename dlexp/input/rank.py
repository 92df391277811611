"""Open an experiment's parts and connect them."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from dlexp.contracts import (
    Batch,
    Context,
    Experiment,
    Hooks,
    Port,
    Ranges,
    Source,
    Store,
    Work,
)
from dlexp.errors import DlexpError, IncompatibleOptions, UsageError, changed
from dlexp.index import Array, Index
from dlexp.input.plan import Plan, ids_of, select, shard, share_size
from dlexp.input.refill import stand_ins
from dlexp.input.subset import RandomRows
from dlexp.seeding import seeded_globals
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
            source = dataset.open(index, context)
        self.ids = int(source.blocks().stops.max())
        hooks = Hooks.of(source)
        self.source, self.blocks = self._limited(source, hooks)
        self.rows = self.blocks.rows
        self.iterable = hooks.iterable
        if self.iterable and (experiment.sampler.shuffles or dataset.subset == "random"):
            raise IncompatibleOptions(
                "An iterable dataset has its own order. Use sampler=sequential."
            )
        if loader.drop_last and self.rows < loader.batch_size:
            raise UsageError(
                f"loader.drop_last leaves no batch: {self.rows} samples are fewer than "
                f"loader.batch_size={loader.batch_size}."
            )
        self.finish = dataset.on_device(source, port)
        opening.announce("the storage")
        store.preload()
        self._versions = index.versions
        if self._versions and not opening.listed_here:
            self._versions = store.versions(list(self._versions))
        on_a_file_system = experiment.form == "tasks" and store.local_path("") is not None
        window = dataset.window
        if hooks.streams is not None and hooks.streams.usual_window:
            window = min(window, hooks.streams.usual_window)
        work = Work(
            source=self.source,
            store=store,
            allocate=port.allocate,
            skip_bad=experiment.on_error == "skip",
            stall_timeout_s=experiment.stall_timeout_s,
            samples=self.rows,
            delay_s=experiment.storage.delay_ms / 1000,
            grouped=self.rows > len(self.blocks.starts),
            window=experiment.sampler.mixing(self.blocks, window),
            seed=experiment.seed,
            profile=experiment.profile,
            device=port.name,
            own_code=hooks.code.own_code if hooks.code else dataset.own_code is not None,
            versions=self._versions if on_a_file_system else {},
            scratch=opening.scratch,
            workers=loader.workers,
        )
        opening.announce("the loader")
        self.audit: str = "ids"  # until the loader says, since `adapt` may plan
        self.work = self.adapt(work)
        self.feed = loader.open(self.work)
        self.audit = self.feed.audit
        self._ordered_rows: dict[int, int] = {}

    def _limited(self, source: Source, hooks: Hooks) -> tuple[Source, Ranges]:
        """The source and its blocks, within `dataset.limit`."""
        experiment, dataset, every = self.experiment, self.experiment.dataset, source.blocks()
        large_blocks = every.rows > len(every.starts) and not hooks.divisible
        drawn = dataset.subset == "random" and experiment.form == "tasks"
        if drawn and large_blocks and dataset.limit and dataset.limit < every.rows:
            subset = RandomRows.choose(source, dataset.limit, experiment.seed)
            return subset, subset.blocks()
        return source, select(every, dataset.limit, dataset.subset, experiment.seed)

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

    def _tail(self, auto_tail: str) -> str:
        tail = self.experiment.sampler.tail
        return auto_tail if tail == "auto" else tail

    def _check_shares(self, rows: int, world: int, tail: str) -> None:
        loader = self.experiment.loader
        if world > 1 and self.audit != "ids":
            raise IncompatibleOptions(
                "This loader reads the rows in its own order, and cannot shard them."
            )
        most = share_size(rows, 0, world, tail)
        if most < (loader.batch_size if loader.drop_last else 1):
            key = "loader.drop_last" if most else "sampler.tail=drop"
            raise UsageError(f"{key} leaves no batch of {rows} samples for {world} ranks.")

    def count_batches(self, epoch: int, rank: int, world: int, auto_tail: str) -> int:
        """How many batches `plan` would give, without the work of ordering them."""
        sampler, loader, rows = self.experiment.sampler, self.experiment.loader, self.rows
        if not sampler.permutes:
            if epoch not in self._ordered_rows:
                order = sampler.order(self.blocks, self.experiment.seed, epoch)
                self._ordered_rows[epoch] = order.rows
            rows = self._ordered_rows[epoch]
        tail = self._tail(auto_tail)
        self._check_shares(rows, world, tail)
        full, rest = divmod(share_size(rows, rank, world, tail), loader.batch_size)
        return full + 1 if rest and not loader.drop_last else full

    def plan(self, epoch: int, rank: int = 0, world: int = 1, auto_tail: str = "keep") -> Plan:
        sampler, loader = self.experiment.sampler, self.experiment.loader
        if self.iterable:  # it shards itself
            return Plan(self.blocks, self.source, loader.batch_size, rank=rank)
        order, tail = sampler.order(self.blocks, self.experiment.seed, epoch), self._tail(auto_tail)
        self._check_shares(order.rows, world, tail)
        ranges = shard(order, rank, world, tail)
        plan = Plan(ranges, self.source, loader.batch_size, loader.drop_last, rank)
        if self.experiment.on_error == "skip" and tail != "keep":
            plan.refill_from = [plan.ranges, order]
        return plan

    def to_ids(self, places: Array) -> Array:
        """The ids of a plan's rows. They differ only in a subset of a table's rows."""
        return self.source.ids[places] if isinstance(self.source, RandomRows) else places

    def due(self, plan: Plan) -> Ranges:
        """The ids that must have arrived or been skipped, each as often as it is named."""
        parts = [plan.due(), *plan.refills]
        ranges = Ranges(*(np.concatenate(edges) for edges in zip(*parts, strict=True)))
        if not isinstance(self.source, RandomRows):
            return ranges
        ids = self.to_ids(ids_of(ranges))
        return Ranges(ids, ids + 1)

    def check_unchanged(self) -> None:
        """Refuse to go on if a file that was indexed from its content has changed since."""
        checked_as_read = self.work.versions and not self.feed.elsewhere
        if not self._versions or (checked_as_read and self.work.skip_bad):
            return
        for key, version in self.store.versions(list(self._versions)).items():
            if version != self._versions[key]:
                raise changed(self.store.where(key))

    def load(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        """The batches on the host. Nothing starts until the first is asked for."""
        if not plan.refill_from:
            return self.feed.batches(epoch, plan, tally)
        return self._refilled(epoch, plan, tally)

    def _refilled(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        size, tasks, missing = self.experiment.loader.batch_size, plan, plan.batches
        while True:
            with closing(self.feed.batches(epoch, tasks, tally)) as batches:
                for batch in batches:
                    missing -= 1
                    yield batch
                    del batch  # its memory must be free for reuse once the trainer drops it
            if missing <= 0 or plan.was_cut or not tally.skipped:
                return
            bad = np.unique([sample for sample, _ in tally.skipped])
            ranges = stand_ins(plan.refill_from, missing * size, bad, self.to_ids)
            if ranges is None:
                raise DlexpError(f"Every sample was skipped. The first: {tally.skipped[0][1]}")
            plan.refills.append(ranges)
            tasks = Plan(ranges, self.source, size, rank=plan.rank)

    def deliver(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        """The batches on the device. Nothing starts until the first is asked for."""
        with closing(self.load(epoch, plan, tally)) as batches:
            yield from self.port.feed(batches, tally, self.finish)

    def close(self) -> None:
        self.feed.close()
