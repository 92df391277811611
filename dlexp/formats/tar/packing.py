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
    """Return the bytes of a tar that has a `.cls` member and an image for each sample.

    Args:
        samples: Each sample's number, original file name, image bytes and label. The number becomes
            the members' name, and only the extension of the original name is kept.

    Example:
        data = as_tar([(0, "cat/a.JPEG", jpeg, 3)])  # 000000000.cls and 000000000.jpg
    """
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
    """Write images as tar shards, each with an `.index.json`, and return the number of shards.

    Args:
        source: The store that holds the images.
        index: The index of that image folder, with each image's key, size and label.
        ids: The samples to write, in the order in which they are written.
        target: The store to write to. `UsageError` is raised if it is not empty.
        shard_bytes: A shard ends once its images have at least this many bytes.
        progress: Is called with the number of samples written so far, and the total.

    Example:
        count = pack(source, index, range(1000), target, 256e6, lambda done, total: None)
    """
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
