"""Images in WebDataset's tar shards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import ClassVar

import numpy as np

from dlexp.contracts import Bytes, EncodedImages, Ranges, Read, Store, Task
from dlexp.datasets.images import Images
from dlexp.errors import SampleError
from dlexp.fields.images.source import ImageSource
from dlexp.formats.tar.headers import BLOCK, LONGEST_LABEL, label_as_read
from dlexp.formats.tar.listing import SIDECAR, index_shards, shard_keys
from dlexp.formats.tar.samples import Pictures
from dlexp.index import Array, Index
from dlexp.tally import Tally

_RUN = 8  # samples in one read: about a megabyte of ImageNet
_GAP = 4 << 20  # bytes of other members, which end a run rather than being read with it
_RELABELLED = "label(s) have changed since the data was indexed, and are given as they were read."


@dataclass(frozen=True)
class ShardSource(ImageSource):
    divisible = True

    @cached_property
    def _shards(self) -> tuple[str, ...]:
        return shard_keys(self.index)

    def blocks(self) -> Ranges:
        """Runs of neighbours in a shard. A sample that is too large to read is a run of its own."""
        shard, offset, size = (self.index.arrays[name] for name in ("shard", "offset", "size"))
        too_large = size > self.max_file_bytes
        apart = (np.diff(shard) != 0) | (np.diff(offset) - size[:-1] > _GAP)
        stretch = np.append(0, (apart | too_large[1:] | too_large[:-1]).cumsum())
        starts = np.flatnonzero((np.arange(len(shard)) - stretch.searchsorted(stretch)) % _RUN == 0)
        return Ranges(starts, np.append(starts[1:], len(shard)))

    def _bounds(self, task: Task) -> tuple[int, int]:
        """From the first header of its samples to their last byte."""
        arrays, last = self.index.arrays, task.stop - 1
        labels = [at for at in arrays["label_offset"][task.start : task.stop].tolist() if at >= 0]
        start = min([arrays["offset"].item(task.start), *labels])
        stop = arrays["offset"].item(last) + arrays["size"].item(last)
        return start - BLOCK, max(stop, max(labels, default=0) + LONGEST_LABEL)

    def reads(self, task: Task) -> Sequence[Read]:
        key = self._shards[self.index.arrays["shard"][task.start]]
        if self.index.arrays["size"].item(task.start) > self.max_file_bytes:
            return (Read(key, 0, 0),)
        start, stop = self._bounds(task)
        return (Read(key, start, stop - start),)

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
                if not fetched:
                    self.check_size(sample)
                if (label := label_as_read(whole, start, *place)) is None:
                    raise SampleError(
                        f"{self.name(sample)} is not where the index has it: the shard has "
                        f"changed. Delete its {SIDECAR} if it has one, and open the dataset again."
                    )
                found.append(label)
        labels = np.array(found, np.int64)
        indexed = self.index.arrays["label"][ids]
        for at in np.flatnonzero(labels != indexed).tolist():
            sample = ids.item(at)
            if self.index.arrays["label_offset"][sample] < 0:
                labels[at] = indexed[at]
            else:
                tally.notice(_RELABELLED, sample, self.name(sample))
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
    companions: ClassVar[tuple[str, ...]] = (SIDECAR,)

    pictures: Pictures = "auto"

    def index(self, store: Store) -> Index:
        return index_shards(store, self.endings, self.classes, self.pictures)
