"""The feeds of `loader.native=true`, which call Ray Data's `read_images` and `read_parquet`."""

from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from pyarrow.fs import LocalFileSystem

from dlexp.columns import as_batch
from dlexp.contracts import Batch, EncodedImages, EncodedTable, Tasks, Work
from dlexp.loaders.draws import own_draws
from dlexp.loaders.peers import check, encoded
from dlexp.loaders.ray.feed import ONCE, Parcel, RayFeed
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.ray import Ray


def native_feed(options: "Ray", work: Work) -> RayFeed:
    check(work, "loader.native=true")
    kind = ImageFeed if isinstance(encoded(work), EncodedImages) else TableFeed
    return kind(options, work)


class _NativeFeed(RayFeed):
    def reading(self) -> dict[str, Any]:
        """Return the arguments that both of Ray's readers take."""
        return {
            "filesystem": LocalFileSystem(),
            "file_extensions": None,
            "concurrency": self.options.workers,
            "ray_remote_args": dict(ONCE),
        }

    def iterate(self, dataset: Any, batch_format: str, epoch: int) -> Any:
        window = max(self.work.window, self.options.batch_size) if self.work.window else None
        batches = dataset.iter_batches(
            batch_size=self.options.batch_size,
            batch_format=batch_format,
            prefetch_batches=self.options.prefetch,
            local_shuffle_buffer_size=window,
            local_shuffle_seed=(self.work.seed + epoch) % 2**32 if window else None,
        )
        return self.in_time(batches)


def _finish(parcel: Parcel, ids: dict[str, int], epoch: int, row: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    work, sample = parcel.open(), ids[row["path"]]
    images: EncodedImages = encoded(work)
    with own_draws(work, epoch, sample):
        image = images.render(Image.fromarray(row["image"]), sample, epoch)
    return {"id": sample, "image": image, "label": images.index.arrays["label"][sample]}


class ImageFeed(_NativeFeed):
    def stream(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        import ray.data

        index, order = encoded(self.work).index, [task.start for task in tasks]
        paths = [self.work.store.local_path(index.key(sample)) or "" for sample in order]
        if not paths:
            return
        finish = partial(_finish, self.parcel, dict(zip(paths, order, strict=True)), epoch)
        with self.context():
            dataset = ray.data.read_images(
                paths, mode="RGB", include_paths=True, partitioning=None, **self.reading()
            ).map(finish, compute=ray.data.TaskPoolStrategy(size=self.options.workers), **ONCE)
        delivered = 0
        for rows in self.iterate(dataset, "numpy", epoch):
            delivered += len(rows["id"])
            yield as_batch({name: np.require(c, requirements="W") for name, c in rows.items()})
            if tasks.overdue() and delivered < tasks.rows and not self.work.window:
                tasks.cut_short(delivered)
                return


class TableFeed(_NativeFeed):
    audit = "count"
    passing_processes = True  # the actors that read footers

    def stream(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        import ray.data

        table: EncodedTable = encoded(self.work)
        paths = [self.work.store.local_path(key) for key in table.keys]
        if self.work.window:
            paths = (
                np.random.default_rng([self.work.seed, epoch]).permutation(np.array(paths)).tolist()
            )
        with self.context():
            dataset = ray.data.read_parquet(paths, **self.reading()).select_columns(table.columns)
            if tasks.rows < self.work.source.blocks().rows:
                dataset = dataset.limit(tasks.rows)
        delivered = 0
        for block in self.iterate(dataset, "pyarrow", epoch):
            delivered += len(block)
            yield as_batch({"id": np.full(len(block), -1), **table.convert(block)})
            if tasks.overdue() and delivered < tasks.rows:
                tasks.cut_short(delivered)
                return
