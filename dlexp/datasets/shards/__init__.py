"""Images in WebDataset's tar shards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import ClassVar

import numpy as np

from dlexp.contracts import RELABELLED, Bytes, EncodedImages, Ranges, Read, Store, Task
from dlexp.datasets.images import Images
from dlexp.datasets.images.source import ImageSource
from dlexp.datasets.shards.headers import BLOCK, LONGEST_LABEL, label_as_read
from dlexp.datasets.shards.listing import SIDECAR, index_shards, shard_keys
from dlexp.errors import SampleError
from dlexp.index import Array, Index
from dlexp.tally import Tally

_RUN = 8  # samples in one read: about a megabyte of ImageNet


@dataclass(frozen=True)
class ShardSource(ImageSource):
    divisible = True

    @cached_property
    def _shards(self) -> tuple[str, ...]:
        return shard_keys(self.index)

    def blocks(self) -> Ranges:
        shard = self.index.arrays["shard"]
        starts = np.flatnonzero((np.arange(len(shard)) - shard.searchsorted(shard)) % _RUN == 0)
        return Ranges(starts, np.append(starts[1:], len(shard)))

    def _bounds(self, task: Task) -> tuple[int, int]:
        """From the first header of its first sample to the last byte of its last."""
        offset, size, label = (
            self.index.arrays[n].item for n in ("offset", "size", "label_offset")
        )
        first, last = task.start, task.stop - 1
        start = offset(first) if label(first) < 0 else min(offset(first), label(first))
        return start - BLOCK, max(offset(last) + size(last), label(last) + LONGEST_LABEL)

    def reads(self, task: Task) -> Sequence[Read]:
        start, stop = self._bounds(task)
        return (Read(self._shards[self.index.arrays["shard"][task.start]], start, stop - start),)

    def files(self, task: Task, data: Sequence[Bytes]) -> Sequence[Bytes]:
        offsets, sizes = (self.index.arrays[n][slice(*task)].tolist() for n in ("offset", "size"))
        whole, start = memoryview(data[0]), self._bounds(task)[0]
        return [whole[at - start :][:size] for at, size in zip(offsets, sizes, strict=True)]

    def labels(
        self, ids: Array, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], tally: Tally
    ) -> Array:
        """As the tar has them now, and only from under the headers that the index expects."""
        names = ("offset", "size", "label_offset", "stamp")
        places = zip(
            ids.tolist(), *(self.index.arrays[n][ids].tolist() for n in names), strict=True
        )
        found = []
        for task, (fetched,) in zip(tasks, data, strict=True):
            whole, start = memoryview(fetched), self._bounds(task)[0]
            for sample, *place in islice(places, task.stop - task.start):
                if (label := label_as_read(whole, start, *place)) is None:
                    raise SampleError(
                        f"{self.name(sample)} is not where the index has it: the shard has "
                        f"changed. Delete its {SIDECAR} if it has one, and open the dataset again."
                    )
                found.append(label)
        labels = np.array(found, np.int64)
        if newer := int((labels != self.index.arrays["label"][ids]).sum()):
            tally.counts[RELABELLED] += newer
        return labels

    def name(self, sample: int) -> str:
        shard = self._shards[self.index.arrays["shard"][sample]]
        return f"{self.index.key(sample)} in {shard or 'the shard'}"

    def encoded(self) -> EncodedImages:
        return replace(super().encoded(), shards=self._shards)


class Shards(Images):
    encoding: ClassVar[str] = "shards"
    window: ClassVar[int] = 256
    source: ClassVar[type[ImageSource]] = ShardSource

    def index(self, store: Store) -> Index:
        return index_shards(store)
