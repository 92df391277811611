"""Write tar shards: of synthetic images, or of a user's image folder."""

import io
import posixpath
import tarfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from pydantic import Field

from dlexp.contracts import Store, Synthetic, WholeFile
from dlexp.datasets.shards.sidecar import SIDECAR, sidecar
from dlexp.demo.images import SyntheticImages
from dlexp.errors import UsageError
from dlexp.index import Index

_READS_AT_ONCE = 32


def _key(number: int) -> str:
    return f"shard-{number:06d}.tar"


def _tar(samples: Iterable[tuple[int, str, bytes, int]]) -> bytes:
    """From each sample's number, old name, bytes and label."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number, name, data, label in samples:
            extension = posixpath.splitext(name)[1].lower().replace(".jpeg", ".jpg")
            for suffix, content in ((".cls", str(label).encode()), (extension, data)):
                info = tarfile.TarInfo(f"{number:09d}{suffix}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


class SyntheticShards(Synthetic):
    count: Annotated[int, Field(ge=1)] = 8
    images: Annotated[int, Field(ge=1)] = 250
    classes: Annotated[int, Field(ge=1, le=100_000)] = 20
    seed: Annotated[int, Field(ge=0)] = 0

    def keys(self) -> list[str]:
        return [_key(number) for number in range(self.count)]

    def content(self, position: int) -> bytes:
        images = SyntheticImages(seed=self.seed)
        numbers = range(position * self.images, (position + 1) * self.images)
        return _tar((n, "a.jpg", images.content(n), n % self.classes) for n in numbers)


def pack(
    source: Store,
    index: Index,
    ids: Sequence[int],
    target: Store,
    shard_bytes: float,
    progress: Callable[[int, int], None],
) -> int:
    """Return how many shards were written. Each is followed by its index."""
    if taken := next(target.list(lambda name: name == ".DS_Store"), None):
        raise UsageError(f"{target.where()} already holds {taken[0]}. Pack into an empty place.")
    sizes, labels = index.arrays["size"], index.arrays["label"]

    def sample(place: int) -> tuple[int, str, bytes, int]:
        key = index.key(n := ids[place])
        return place, key, bytes(source.read(WholeFile(key, 0, int(sizes[n])))), int(labels[n])

    start = size = shards = 0
    progress(0, len(ids))
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        for stop, n in enumerate(ids, 1):
            size += int(sizes[n])
            if size >= shard_bytes or stop == len(ids):
                data = _tar(pool.map(sample, range(start, stop)))
                target.write(_key(shards), data)
                target.write(_key(shards) + SIDECAR, sidecar(data))
                start, size, shards = stop, 0, shards + 1
                progress(stop, len(ids))
    return shards
