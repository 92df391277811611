"""Open an experiment's parts and connect them."""

from dlexp.contracts import Context, Experiment, Store, Work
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
        self.blocks = select(self.source.blocks(), dataset.limit, dataset.subset, experiment.seed)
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
            )
        )

    def plan(self, epoch: int, rank: int = 0, world: int = 1, auto_tail: str = "keep") -> Plan:
        sampler, loader = self.experiment.sampler, self.experiment.loader
        order = sampler.order(self.blocks, self.experiment.seed, epoch)
        ranges = shard(order, rank, world, auto_tail if sampler.tail == "auto" else sampler.tail)
        if loader.drop_last:
            ranges = ranges.cut(0, ranges.rows - ranges.rows % loader.batch_size)
        return Plan(ranges, self.source, loader.batch_size)

    def close(self) -> None:
        self.feed.close()
