"""Images in WebDataset's tar shards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from dlexp.contracts import Bytes, EncodedImages, Ranges, Read, Store, Task
from dlexp.datasets.images import Images
from dlexp.datasets.images.source import ImageSource
from dlexp.datasets.shards.listing import index_shards, shard_keys
from dlexp.index import Index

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

    def reads(self, task: Task) -> Sequence[Read]:
        arrays, last = self.index.arrays, task.stop - 1
        start, stop = arrays["offset"][task.start], arrays["offset"][last] + arrays["size"][last]
        return (Read(self._shards[arrays["shard"][last]], int(start), int(stop - start)),)

    def files(self, task: Task, data: Sequence[Bytes]) -> Sequence[Bytes]:
        offsets, sizes = (self.index.arrays[n][slice(*task)].tolist() for n in ("offset", "size"))
        whole = memoryview(data[0])
        return [whole[at - offsets[0] :][:size] for at, size in zip(offsets, sizes, strict=True)]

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
