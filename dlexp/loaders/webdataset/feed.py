"""WebDataset streams whole shards, decodes with Pillow, and batches in a DataLoader's workers."""

import os
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import webdataset as wds

from dlexp.contracts import Batch, EncodedImages, Feed, Piece, Rows, Tasks, Work
from dlexp.errors import IncompatibleOptions, StallError
from dlexp.index import Array
from dlexp.loaders import peers
from dlexp.loaders.batcher import rebatch
from dlexp.loaders.draws import worker_seeds
from dlexp.loaders.starting import main_hider, start_method
from dlexp.loaders.webdataset.opening import Opener
from dlexp.loaders.workers import (
    end_dataloader,
    follow_the_trainer,
    kill_workers,
    notice_deaths,
    starting_a_dataloader,
)
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.webdataset import WebDataset


@dataclass
class _Stages:
    """The WebDataset pipeline stages that pick out the planned pictures and decode them.

    Picking is needed because a rank's share may begin or end inside a shard.
    """

    images: EncodedImages
    shards: dict[str, int]
    """Each shard's number, by its name."""
    planned: Array
    epoch: int

    def pictures(self, samples: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Yield the planned pictures among the members. Nothing else is decoded or unpickled."""
        name = None
        ids: dict[str, deque[int]] = {}
        for sample in samples:
            if sample["__url__"] != name:
                name = sample["__url__"]
                ids = self._ids(self.shards[name])
            for part, data in sample.items():
                same_name = ids.get(f"{sample['__key__']}.{part}".lower())
                if same_name and self.planned[number := same_name.popleft()]:
                    label = self._label(number, sample, part)
                    yield {"id": number, "data": data, "label": label, "__key__": str(number)}

    def _ids(self, shard: int) -> dict[str, deque[int]]:
        """Return a shard's ids by member name. A name may occur several times."""
        index = self.images.index
        ids: dict[str, deque[int]] = defaultdict(deque)
        for number in range(*index.arrays["shard"].searchsorted([shard, shard + 1])):
            ids[index.key(number).lower()].append(number)
        return ids

    def _label(self, number: int, sample: dict[str, Any], part: str) -> int:
        """Return the label, from the shard if the sample is a `KEY.jpg` with a `KEY.cls`."""
        arrays = self.images.index.arrays
        if "cls" in sample and "." not in part and arrays["label_offset"][number] >= 0:
            return int(sample["cls"])
        return int(arrays["label"][number])

    def render(self, picture: dict[str, Any]) -> dict[str, Any]:
        assert self.images.open is not None
        number = picture["id"]
        image = self.images.render(self.images.open(picture["data"], number), number, self.epoch)
        return {"id": number, "image": torch.from_numpy(image), "label": picture["label"]}


def _all_of_them(shards: Iterator[Any]) -> Iterator[Any]:
    return shards


def _start_worker(scratch: str | None, number: int) -> None:
    follow_the_trainer(scratch)


class WebDatasetFeed(Feed):
    ordered = False

    def __init__(self, options: "WebDataset", work: Work) -> None:
        peers.check_no_skipping(work, "loader=webdataset")
        self._options, self._work = options, work
        self._images: EncodedImages = peers.encoded(work)
        if work.store.link(self._images.shards[0]) is None:
            raise IncompatibleOptions(
                "loader=webdataset reads file systems and S3, but for S3 Express and requester "
                "pays. Use loader=pipeline."
            )

    def _loader(self, epoch: int, tasks: Tasks, method: str | None) -> Any:
        options, shard = self._options, self._images.index.arrays["shard"]
        planned, numbers = np.zeros(len(shard), bool), dict[int, None]()
        for start, stop in tasks:
            planned[start:stop], numbers[int(shard[start])] = True, None
        shards = {self._images.shards[n]: n for n in numbers}
        stages = _Stages(self._images, shards, planned, epoch)
        dataset = wds.WebDataset(
            list(shards), shardshuffle=False, nodesplitter=_all_of_them, empty_check=False
        ).compose(stages.pictures)
        Opener({name: self._work.store.link(name) or "" for name in shards}).replace_in(dataset)
        if self._work.window:  # while the samples are still small
            dataset = dataset.shuffle(self._work.window, seed=self._work.seed + epoch)
        return wds.WebLoader(
            dataset.map(stages.render),
            batch_size=options.batch_size,
            num_workers=options.workers,
            prefetch_factor=options.prefetch,
            timeout=self._work.stall_timeout_s,
            multiprocessing_context=method,
            worker_init_fn=partial(_start_worker, self._work.scratch),
            generator=worker_seeds(self._work, epoch, tasks.rank),
        )

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        if not tasks.rows:
            return
        method, owner = start_method("auto"), os.getpid()
        with peers.explained(lambda: "WebDataset"):
            with main_hider(self._work if method else None)(), starting_a_dataloader():
                theirs = notice_deaths(iter(self._loader(epoch, tasks, method).pipeline[0]))
            try:
                yield from self._rebatched(theirs, tasks)
            except RuntimeError as error:
                if str(error).startswith("DataLoader timed out"):
                    raise StallError.after(self._work.stall_timeout_s, "WebDataset") from None
                raise
            finally:
                if os.getpid() == owner:
                    kill_workers(theirs)
                    end_dataloader(theirs)

    def _rebatched(self, theirs: Iterator[Rows], tasks: Tasks) -> Iterator[Batch]:
        """Cut the batches again, since each worker ends with a short one."""
        pieces = (
            Piece({n: rows[n] for n in ("id", "image", "label")}, len(rows["id"]))
            for rows in theirs
        )
        delivered = 0
        for batch in rebatch(pieces, self._options.batch_size):
            delivered += len(batch["id"])
            yield batch
            if tasks.overdue() and delivered < tasks.rows:
                tasks.cut_short(delivered)
                return

    def close(self) -> None:
        pass
