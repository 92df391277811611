"""Open an experiment's parts and connect them."""

from dlexp.contracts import Context, Experiment, Opaque, Store, Work
from dlexp.errors import UsageError
from dlexp.index import Index
from dlexp.runner.plan import Plan, select, shard


class Rig:
    """One rank's source, device and loader."""

    def __init__(self, experiment: Experiment, store: Store, index: Index) -> None:
        dataset, loader = experiment.dataset, experiment.loader
        self.experiment = experiment
        self.store = store
        self.source = dataset.open(index, Context(experiment.seed, loader.prefers))
        every = self.source.blocks()
        self.ids = int(every.stops.max())
        self.blocks = select(every, dataset.limit, dataset.subset, experiment.seed)
        self.streams = isinstance(self.source, Opaque) and self.source.iterable
        if self.streams and (experiment.sampler.shuffles or dataset.subset == "random"):
            raise UsageError("An iterable dataset has its own order. Use sampler=sequential.")
        if loader.drop_last and self.blocks.rows < loader.batch_size:
            raise UsageError(
                f"loader.drop_last leaves no batch: {self.blocks.rows} samples are fewer than "
                f"loader.batch_size={loader.batch_size}."
            )
        self.port = experiment.device.open()
        store.preload()
        skip = experiment.on_error == "skip"
        self.feed = loader.open(
            Work(
                self.source,
                store,
                self.port.allocate,
                skip,
                experiment.stall_timeout_s,
                self.blocks.rows,
                experiment.storage.delay_ms / 1000,
                self.blocks.rows > len(self.blocks.starts),
                experiment.sampler.mixing(self.blocks),
                experiment.seed,
                experiment.profile,
            )
        )

    def plan(self, epoch: int, rank: int = 0, world: int = 1, auto_tail: str = "keep") -> Plan:
        sampler, loader = self.experiment.sampler, self.experiment.loader
        if self.streams:  # it shards itself
            return Plan(self.blocks, self.source, loader.batch_size)
        if world > 1 and self.feed.audit != "ids":
            raise UsageError("This loader reads the rows in its own order, and cannot shard them.")
        order = sampler.order(self.blocks, self.experiment.seed, epoch)
        ranges = shard(order, rank, world, auto_tail if sampler.tail == "auto" else sampler.tail)
        if loader.drop_last:
            ranges = ranges.cut(0, ranges.rows - ranges.rows % loader.batch_size)
        return Plan(ranges, self.source, loader.batch_size)

    def close(self) -> None:
        self.feed.close()
