"""Write images and their labels as tar shards."""

import io
import posixpath
import tarfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from dlexp.contracts import Store, WholeFile
from dlexp.errors import UsageError
from dlexp.formats.tar.sidecar import SIDECAR, sidecar
from dlexp.index import Index

_READS_AT_ONCE = 32


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def as_tar(samples: Iterable[tuple[int, str, bytes, int]]) -> bytes:
    """From each sample's number, old name, bytes and label."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number, name, data, label in samples:
            extension = posixpath.splitext(name)[1].lower().replace(".jpeg", ".jpg")
            for suffix, content in ((".cls", str(label).encode()), (extension, data)):
                info = tarfile.TarInfo(f"{number:09d}{suffix}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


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
                data = as_tar(pool.map(sample, range(start, stop)))
                target.write(shard_name(shards), data)
                target.write(shard_name(shards) + SIDECAR, sidecar(data))
                start, size, shards = stop, 0, shards + 1
                progress(stop, len(ids))
    return shards
