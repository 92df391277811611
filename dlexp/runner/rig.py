"""Open an experiment's parts and connect them."""

from collections.abc import Generator
from contextlib import closing

from dlexp.contracts import Batch, Context, Experiment, Opaque, Port, Store, Work
from dlexp.errors import Impossible, UsageError
from dlexp.index import Index
from dlexp.runner.plan import Plan, select, shard
from dlexp.tally import Tally


class Rig:
    """One rank's source, device and loader."""

    def __init__(self, experiment: Experiment, store: Store, index: Index, port: Port) -> None:
        dataset, loader = experiment.dataset, experiment.loader
        self.experiment = experiment
        self.store = store
        self.source = dataset.open(
            index, Context(experiment.seed, loader.prefers, experiment.sampler, port.name)
        )
        every = self.source.blocks()
        self.ids = int(every.stops.max())
        self.blocks = select(every, dataset.limit, dataset.subset, experiment.seed)
        self.streams = isinstance(self.source, Opaque) and self.source.iterable
        if self.streams and (experiment.sampler.shuffles or dataset.subset == "random"):
            raise Impossible("An iterable dataset has its own order. Use sampler=sequential.")
        if loader.drop_last and self.blocks.rows < loader.batch_size:
            raise UsageError(
                f"loader.drop_last leaves no batch: {self.blocks.rows} samples are fewer than "
                f"loader.batch_size={loader.batch_size}."
            )
        self.port = port
        self.finish = dataset.on_device(self.source, port)
        store.preload()
        skip = experiment.on_error == "skip"
        self.audit = "ids"
        work = Work(
            self.source,
            store,
            self.port.allocate,
            skip,
            experiment.stall_timeout_s,
            self.blocks.rows,
            experiment.storage.delay_ms / 1000,
            self.blocks.rows > len(self.blocks.starts),
            experiment.sampler.mixing(self.blocks, dataset.window),
            experiment.seed,
            experiment.profile,
            port.name,
        )
        self.feed = loader.open(self.adapt(work))
        self.audit = self.feed.audit

    def adapt(self, work: Work) -> Work:
        return work

    def plan(self, epoch: int, rank: int = 0, world: int = 1, auto_tail: str = "keep") -> Plan:
        sampler, loader = self.experiment.sampler, self.experiment.loader
        if self.streams:  # it shards itself
            return Plan(self.blocks, self.source, loader.batch_size)
        if world > 1 and self.audit != "ids":
            raise Impossible("This loader reads the rows in its own order, and cannot shard them.")
        order = sampler.order(self.blocks, self.experiment.seed, epoch)
        tail = auto_tail if sampler.tail == "auto" else sampler.tail
        most = order.rows // world if tail == "drop" else -(-order.rows // world)
        if most < (loader.batch_size if loader.drop_last else 1):
            key = "loader.drop_last" if most else "sampler.tail=drop"
            raise UsageError(f"{key} leaves no batch of {order.rows} samples for {world} ranks.")
        ranges = shard(order, rank, world, tail)
        return Plan(ranges, self.source, loader.batch_size, loader.drop_last)

    def deliver(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        """The batches on the device. Nothing starts until the first is asked for."""
        with closing(self.feed.batches(epoch, plan, tally)) as batches:
            yield from self.port.feed(batches, tally, self.finish)

    def close(self) -> None:
        self.feed.close()
