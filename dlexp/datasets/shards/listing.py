"""Find each sample's image and label in tar files."""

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
from dlexp.datasets.stream import open_key
from dlexp.errors import UsageError
from dlexp.index import Index, pack_keys

SIDECAR = ".index.json"
_AT_ONCE = 16
_LONGEST_HEADER, _LONGEST_LABEL = 1 << 20, 64


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    label: int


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
                entries.append(
                    (info, _label(file, info) if info.name.lower().endswith(".cls") else None)
                )
        file.seek(archive.offset)  # tarfile takes a cut or a damaged header for the end
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it is cut or damaged at byte {archive.offset}")
    members = []
    for _, group in groupby(entries, lambda entry: _stem(entry[0].name)):
        parts = list(group)
        label = next((label for _, label in parts if label is not None), -1)
        images = [info for info, _ in parts if info.name.lower().endswith(EXTENSIONS)]
        members += [Member(info.name, info.offset_data, info.size, label) for info in images[:1]]
    return members


def _label(file: IO[bytes], info: tarfile.TarInfo) -> int:
    file.seek(info.offset_data)
    text = file.read(min(info.size, _LONGEST_LABEL))
    with suppress(ValueError):
        if abs(label := int(text)) < 2**63:
            return label
    raise tarfile.ReadError(f"{info.name} holds {text!r}, and no class number")


def _members(store: Store, key: str, sizes: dict[str, int]) -> list[Member]:
    if (sidecar := key + SIDECAR) in sizes:
        with suppress(ValueError, TypeError, KeyError):  # then it is not ours
            known = json.loads(bytes(store.read(Read(sidecar, 0, sizes[sidecar]))))
            if known["size"] == sizes[key]:
                return [Member(*member) for member in known["members"]]
    try:
        piece = 1 << 12 if store.local_path(key) else 1 << 22
        return scan(open_key(store, key, sizes[key], piece), sizes[key])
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
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = list(pool.map(lambda key: _members(store, key, sizes), keys))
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
    return Index(arrays | pack_keys(member.name for member in members), notes)


def shard_keys(index: Index) -> tuple[str, ...]:
    return tuple(index.arrays["shard_keys"].tolist())
