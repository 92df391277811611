"""WebDataset streams whole shards, decodes with Pillow, and batches in a DataLoader's workers."""

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import webdataset as wds

from dlexp.contracts import Batch, EncodedImages, Feed, Rows, Tasks, Work
from dlexp.errors import Impossible, StallError
from dlexp.index import Array
from dlexp.loaders import peers
from dlexp.loaders.batcher import Piece, rebatch
from dlexp.loaders.draws import worker_seeds
from dlexp.loaders.starting import main_hider, start_method
from dlexp.loaders.workers import (
    end_dataloader,
    follow_the_trainer,
    kill_workers,
    starting_a_dataloader,
)
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.webdataset import WebDataset


@dataclass
class _Stages:
    """From its samples to ours. A rank's share may begin or end inside a shard."""

    images: EncodedImages
    links: dict[str, int]
    planned: Array
    epoch: int
    _ids: dict[str, dict[str, int]] = field(default_factory=dict)

    def _find(self, sample: dict[str, Any]) -> tuple[int, str] | None:
        if (link := sample["__url__"]) not in self._ids:
            index = self.images.index
            first, last = index.arrays["shard"].searchsorted(self.links[link] + np.arange(2))
            self._ids[link] = {index.key(n).lower(): n for n in range(first, last)}
        names = ((f"{sample['__key__']}.{part}".lower(), part) for part in sample)
        return next(((self._ids[link][n], part) for n, part in names if n in self._ids[link]), None)

    def is_planned(self, sample: dict[str, Any]) -> bool:
        return (found := self._find(sample)) is not None and bool(self.planned[found[0]])

    def render(self, sample: dict[str, Any]) -> Rows:
        number, part = self._find(sample) or (-1, "")
        image = self.images.render(sample[part], number, self.epoch)
        return {"id": number, "image": torch.from_numpy(image), "label": sample.get("cls", -1)}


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
            raise Impossible("loader=webdataset reads file systems and S3. Use loader=pipeline.")

    def _loader(self, epoch: int, tasks: Tasks, method: str | None) -> Any:
        options, shard = self._options, self._images.index.arrays["shard"]
        planned, numbers = np.zeros(len(shard), bool), dict[int, None]()
        for start, stop in tasks:
            planned[start:stop], numbers[int(shard[start])] = True, None
        links = {self._work.store.link(self._images.shards[n]) or "": n for n in numbers}
        stages = _Stages(self._images, links, planned, epoch)
        dataset = wds.WebDataset(
            list(links), shardshuffle=False, nodesplitter=_all_of_them, empty_check=False
        ).select(stages.is_planned)
        if self._work.window:  # while the samples are still small
            dataset = dataset.shuffle(self._work.window, seed=self._work.seed + epoch)
        return wds.WebLoader(
            dataset.decode("pil").map(stages.render),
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
                theirs = iter(self._loader(epoch, tasks, method).pipeline[0])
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
        """Each worker ends with a short batch."""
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
