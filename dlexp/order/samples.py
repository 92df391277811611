"""Choose the samples that `dataset.limit` and `dataset.subset` leave of a source."""

from collections.abc import Callable

import numpy as np

from dlexp.contracts import Experiment, Ranges, Samples, Source
from dlexp.index import Array
from dlexp.order.lazy import LazyOrder
from dlexp.order.subset import RandomRows
from dlexp.seeding.permutation import Permutation


def limited(blocks: Ranges, limit: int | None, subset: str, seed: int) -> Ranges:
    """Return the first `limit` ids, or as many from random blocks, in the order of the index."""
    if limit is None or limit >= blocks.rows:
        return blocks
    if subset == "first":
        return blocks.cut(0, limit)
    order = np.random.default_rng(seed).permutation(len(blocks.starts))
    starts, stops = Ranges(blocks.starts[order], blocks.stops[order]).cut(0, limit)
    return Ranges(np.sort(starts), np.sort(stops))


class SampleSet:
    """The samples that an experiment uses, and the sampler that orders them."""

    def __init__(
        self, experiment: Experiment, source: Source, labels: Callable[[], Array | None]
    ) -> None:
        dataset, every = experiment.dataset, source.blocks()
        self._seed, self._is_random = experiment.seed, dataset.subset == "random"
        self.source = source
        """The source to read from. It is a wrapper if single rows are chosen from large blocks."""
        self.subset: Array | None = None
        """The ids that such a wrapper has chosen. `blocks` then hold positions in this array."""
        limit = min(dataset.limit or every.rows, every.rows)
        self.is_limited = limit < every.rows
        picks_rows = self._is_random and experiment.form == "tasks" and self.is_limited
        if picks_rows and source.reads_singly:
            self.blocks = every.cut(0, limit)  # `lazy_order` maps these positions to random ids
        elif picks_rows and every.rows > len(every.starts) and not source.divisible:
            self.source = chosen = RandomRows(source, limit, self._seed)
            self.blocks, self.subset = chosen.blocks(), chosen.ids
        else:
            self.blocks = limited(every, limit, dataset.subset, self._seed)
        self.rows = self.blocks.rows
        self.id_count = int(every.stops.max())
        """All ids of the whole dataset lie below this."""
        self.grouped = self.rows > len(self.blocks.starts)
        """True if any block has several rows."""
        one_by_one = source.divisible or source.task_is_batch or not self.grouped
        samples = Samples(self.id_count, self.blocks, one_by_one, labels)
        self.sampler = experiment.sampler.fitted(samples)

    def lazy_order(self, epoch: int) -> LazyOrder | None:
        """Return the epoch's order, if it is an order of single samples that is never listed."""
        if not self.source.reads_singly:
            return None
        steps = []
        if shuffled := self.sampler.lazy_order(self.rows, self._seed, epoch):
            steps.append((shuffled, self.rows))
        if self._is_random and self.rows < self.id_count:
            steps.append((Permutation(self.id_count, self._seed, 0), self.id_count))
        return LazyOrder(tuple(steps)) if steps else None
