"""Sample a batch's subgraph and gather its features, in the loader or on the device."""

import mmap
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dlexp.contracts import (
    Allocate,
    Batch,
    Bytes,
    Context,
    Csr,
    Expander,
    GraphSampler,
    IdBatchTask,
    Port,
    Ranges,
    Rows,
    Scope,
    Task,
    Whole,
)
from dlexp.datasets.graph.features import Gather, on_device, open_features
from dlexp.errors import UsageError
from dlexp.index import Array, Index
from dlexp.runtime.memory import BufferPool
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.graph import Graph


def _seeds(index: Index, name: str) -> Array:
    """Return the ids of the seed nodes that `dataset.seeds` names."""
    masks = sorted(mask for mask in index.arrays if mask.endswith("_mask"))
    if name == "all":
        return np.arange(len(index.arrays["x"]))
    if name not in masks:
        known = ", ".join([*masks, "all"])
        raise UsageError(
            f"The graph has no {name} of one dimension. Set dataset.seeds to: {known}."
        )
    if not len(index.arrays[name]):
        raise UsageError(f"No samples: {name} names no node.")
    return index.arrays[name]


class GraphSource(Whole):
    """An open graph, whose sample ids are positions in the list of seed nodes.

    `decode` does as much of the sampling and gathering as can run in the loader.
    `OnDeviceStages` does the rest once the batch is on the device.
    """

    def __init__(self, index: Index, options: "Graph", context: Context) -> None:
        assert isinstance(context.sampler, GraphSampler)
        self.index, self.options, self.context = index, options, context
        self.sampler = context.sampler
        self.csr = Csr(index.arrays["indptr"], index.arrays["edges"])
        # XLA does not tell when a batch has arrived, so the stages cannot be timed there.
        self.timed = not context.device.startswith("xla")
        self.gathers_late = on_device(options, context.device)
        self.details: dict[str, str] = {"features": options.features}
        self._seeds = _seeds(index, options.seeds)
        for array in (*self.csr, index.arrays["x"]):  # take the page faults during start-up
            array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize].sum(dtype=np.float64)
        self._expander = self._gather = None
        if not self.sampler.on_device:
            self._expander = self.open_sampler()
            if not self.gathers_late:
                self._gather = open_features(options, index, context.device)
        elif not context.device.startswith("cuda"):
            self.open_sampler()  # raises an error that says that the sampler needs a GPU

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphSource, (self.index, self.options, self.context)

    def open_sampler(self) -> Expander:
        expander = self.sampler.open(self.csr, self.context.device)
        self.details |= expander.details
        return expander

    def blocks(self) -> Ranges:
        ids = np.arange(len(self._seeds))
        return Ranges(ids, ids + 1)

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        assert isinstance(task, IdBatchTask)
        seeds = self._seeds[task.ids]
        entropy = [self.context.seed, scope.epoch, int(task.ids[0]), task.start]
        stream = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        rows: Rows = {"id": task.ids.copy(), "n_id": seeds, "stream": stream}
        if "y" in self.index.arrays:
            rows["y"] = self.index.arrays["y"][seeds]
        scope.tally.lap("decode")
        self.complete(rows, self._expander, self._gather, scope.buffer, scope.tally)
        return rows

    def complete(
        self,
        rows: Rows,
        expander: Expander | None,
        gather: Gather | None,
        memory: Allocate,
        tally: Tally,
        wait: Callable[[], None] = lambda: None,
    ) -> None:
        """Add the subgraph and the features to `rows`, and charge their time to the tally.

        Args:
            rows: The batch so far. `n_id` holds the seeds, until the sampler replaces it.
            expander: The sampler, or None if sampling happens elsewhere.
            gather: The feature gather, or None if it happens elsewhere or not at all.
            memory: Allocates the outputs.
            tally: Receives the stage times and the amounts.
            wait: Waits for the device, so that a stage's time includes its kernels.
        """
        if expander:
            rows["n_id"], rows["adjs"], edges = expander.expand(
                rows["n_id"], rows.pop("stream"), memory
            )
            wait()
            tally.lap("sample", self.timed)
            tally.amounts["edges"] += edges
            tally.amounts["nodes"] += len(rows["n_id"])
        if gather:
            rows["x"], hits = gather(rows["n_id"], memory)
            wait()
            tally.lap("gather", self.timed)
            tally.amounts["gather_bytes"] += rows["x"].nbytes
            if hits is not None:
                tally.amounts["cache_hits"] += hits


class OnDeviceStages:
    """Does the sampling and gathering that is left once a batch is on the device.

    The time of the copy to the device is split between those two stages, by the bytes of each.
    """

    def __init__(self, source: GraphSource, port: Port) -> None:
        self._source = source
        self._port = port
        self._pool = BufferPool(port.allocate, spare=2)
        self._expander = source.open_sampler() if source.sampler.on_device else None
        self._gather = None
        if source.gathers_late or self._expander:
            self._gather = open_features(source.options, source.index, port.name)
        if self._gather and not source.gathers_late:
            self._gather = self._by_way_of_the_host(self._gather)

    def _by_way_of_the_host(self, gather: Gather) -> Gather:
        """Wrap a CPU gather, so that it takes ids from the device and returns rows there."""

        def there_and_back(n_id: Any, memory: Allocate) -> tuple[Any, int | None]:
            rows, hits = gather(n_id.cpu(), memory)
            return torch.as_tensor(rows).to(self._port.name), hits

        return there_and_back

    def __call__(self, batch: Batch, tally: Tally) -> Batch:
        began = tally.began
        self._port.end_step()
        tally.start()
        features = batch["x"].nbytes if "x" in batch else 0
        edges = sum(adj.edge_index.nbytes + adj.e_id.nbytes for adj in batch.get("adjs", ()))
        share = features / (features + edges + batch["n_id"].nbytes)
        middle = (arrived := perf_counter()) - (arrived - began) * share
        tally.spans["sample"].append((began, middle))
        tally.spans["gather"].append((middle, arrived))
        self._source.complete(
            batch, self._expander, self._gather, self._pool.take, tally, self._port.end_step
        )
        return batch
