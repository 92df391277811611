"""Find each sample's image and label in tar files."""

import io
import json
import posixpath
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from typing import IO, NamedTuple

import numpy as np

from dlexp.contracts import Read, Store
from dlexp.datasets.images.folder import EXTENSIONS
from dlexp.datasets.per_file import is_clutter
from dlexp.datasets.shards import headers
from dlexp.datasets.shards.headers import BLOCK, Member
from dlexp.datasets.stream import open_key
from dlexp.errors import UsageError
from dlexp.index import Index, pack_keys, pack_versions

SIDECAR = ".index.json"
_AT_ONCE = 16
_LONGEST_HEADER = 1 << 20


class _Bounded(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (self.type in b"LKxgX" and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError(f"a header claims {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def _stem(name: str) -> str:
    """WebDataset's key: all up to the first dot of the last part."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def scan(file: IO[bytes], size: int) -> list[Member]:
    """Members in a row with one key are a sample: its first image, and its `.cls` if it has one."""
    entries = []
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_Bounded) as archive:
        while info := archive.next():
            if info.offset_data + info.size > size:
                raise tarfile.ReadError(f"it ends inside {info.name}")
            hidden = any(is_clutter(part) and part != "." for part in info.name.split("/"))
            if info.islnk() or info.issym() or info.issparse():
                raise tarfile.ReadError(f"{info.name} is a link, or sparse")
            if info.isfile() and not hidden:
                entries.append(_entry(file, info))
        file.seek(archive.offset)  # tarfile takes a cut or a damaged header for the end
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it is cut or damaged at byte {archive.offset}")
    members = []
    for _, group in groupby(entries, lambda entry: _stem(entry.info.name)):
        parts = list(group)
        images = [part for part in parts if part.info.name.lower().endswith(EXTENSIONS)]
        classes = [part for part in parts if part.label is not None]
        if images:
            members.append(_member(images[0], classes[0] if classes else None))
    return members


class _Entry(NamedTuple):
    info: tarfile.TarInfo
    header_name: bytes
    label: int | None


def _entry(file: IO[bytes], info: tarfile.TarInfo) -> _Entry:
    file.seek(info.offset_data - BLOCK)
    header = file.read(BLOCK)
    if not info.name.lower().endswith(".cls"):
        return _Entry(info, headers.name_field(header), None)
    text = file.read(min(info.size, headers.LONGEST_LABEL))
    if (label := headers.class_number(text)) is None:
        raise tarfile.ReadError(f"{info.name} holds {text!r}, and no class number")
    return _Entry(info, headers.name_field(header), label)


def _member(image: _Entry, label: _Entry | None) -> Member:
    place = (image.info.name, image.info.offset_data, image.info.size)
    if label is None or label.label is None:
        return Member(*place, -1, -1, headers.stamp(image.header_name, b""))
    stamp = headers.stamp(image.header_name, label.header_name)
    return Member(*place, label.label, label.info.offset_data, stamp)


def sidecar(shard: bytes) -> bytes:
    """The index that `pack` puts beside a shard: each image's name, offset, size and label."""
    members = [member[:4] for member in scan(io.BytesIO(shard), len(shard))]
    return json.dumps({"size": len(shard), "members": members}).encode()


def _packed_member(name: str, offset: int, size: int, label: int) -> Member:
    """`pack` writes a sample's `.cls`, of one block, just before the header of its image."""
    stamp = headers.stamp(name.encode(), f"{name.partition('.')[0]}.cls".encode())
    return Member(name, int(offset), int(size), int(label), offset - 2 * BLOCK, stamp)


def _from_sidecar(store: Store, key: str, sizes: dict[str, int]) -> list[Member] | None:
    """None unless the index fits the shard: in size, and in the headers of its two ends.

    Times are no guide, since copying changes them. The other headers are checked as they are read.
    """
    with suppress(ValueError, TypeError, KeyError, IndexError, AttributeError):  # it is not ours
        known = json.loads(bytes(store.read(Read(key + SIDECAR, 0, sizes[key + SIDECAR]))))
        members = [_packed_member(*member) for member in known["members"]]
        ends = (members[0], members[-1])
        if known["size"] == sizes[key] and all(_is_there(store, key, sizes[key], m) for m in ends):
            return members
    return None


def _is_there(store: Store, key: str, size: int, member: Member) -> bool:
    start = member.label_offset - BLOCK
    if start < 0 or member.offset + member.size > size:
        return False
    data = memoryview(store.read(Read(key, start, member.offset - start)))
    return headers.label_as_read(data, start, *member[1:3], *member[4:]) == member.label


def _members(store: Store, key: str, sizes: dict[str, int]) -> tuple[list[Member], bool]:
    """The shard's samples, and whether it has an index that does not fit it."""
    indexed = key + SIDECAR in sizes
    if indexed and (members := _from_sidecar(store, key, sizes)):
        return members, False
    try:
        piece = 1 << 12 if store.local_path(key) else 1 << 22
        return scan(open_key(store, key, sizes[key], piece), sizes[key]), indexed
    except (tarfile.TarError, ValueError) as error:
        raise UsageError(
            f"{store.where(key)} is no whole, uncompressed tar file: {error}."
        ) from None


def index_shards(store: Store) -> Index:
    own = store.file_size()
    sizes = {"": own} if own is not None else dict(store.list(is_clutter))
    keys = sorted(key for key in sizes if not key or key.lower().endswith(".tar"))
    if packed := [key for key in sizes if key.lower().endswith((".tar.gz", ".tgz"))]:
        raise UsageError(
            f"{store.where(packed[0])} is compressed, so no part of it can be read. Gunzip it."
        )
    versions = store.versions(keys)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        listed = dict(zip(keys, pool.map(lambda k: _members(store, k, sizes), keys), strict=True))
    found = [shard for shard, _ in listed.values()]
    if not (members := [member for shard in found for member in shard]):
        raise UsageError(
            f"No images in the {len(keys)} .tar file(s) of {store.where()}. Check dataset.path, "
            "or write shards with `dlexp pack`."
        )
    arrays = {n: np.array([getattr(m, n) for m in members], np.int64) for n in Member._fields[1:]}
    arrays["shard"] = np.arange(len(keys)).repeat([len(shard) for shard in found])
    arrays["shard_keys"] = np.array(keys)
    unlabelled = int((arrays["label"] == -1).sum())
    notes = [f"{unlabelled:,} sample(s) have no class, so their label is -1."] * bool(unlabelled)
    if stale := [key for key, (_, misfit) in listed.items() if misfit]:
        notes.append(
            f"{len(stale):,} shard(s) differ from their {SIDECAR}, such as {stale[0]}, "
            "so their own headers were read."
        )
    arrays |= pack_versions(versions)
    return Index(arrays | pack_keys(member.name for member in members), notes)


def shard_keys(index: Index) -> tuple[str, ...]:
    return tuple(index.arrays["shard_keys"].tolist())
