"""Walk a tar file's headers."""

import tarfile
from typing import IO, NamedTuple

from dlexp.contracts import Store
from dlexp.errors import BadFiles
from dlexp.formats.per_file import is_clutter
from dlexp.formats.stream import open_key
from dlexp.formats.tar import headers
from dlexp.formats.tar.headers import BLOCK

_LONGEST_HEADER = 1 << 20
_LONGEST_CLASS = 256
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tar.lz4")


class Entry(NamedTuple):
    """A member that is no folder and is not hidden."""

    name: str
    offset: int
    size: int
    header_name: bytes
    """The name field of its header, which holds only a part of a long name."""
    text: bytes | None
    """The start of a `.cls`."""
    has_bytes: bool
    """False for a link, a device or a sparse file."""


class _Bounded(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (self.type in b"LKxgX" and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError(f"a header claims {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def refuse_compressed(store: Store, sizes: dict[str, int]) -> None:
    if packed := sorted(key for key in sizes if store.where(key).lower().endswith(_COMPRESSED)):
        advice = "so no part of it can be read. Gunzip it, or the like"
        if len(packed) < len(sizes):
            advice += ", and end dataset.path in /*.tar to read the plain ones"
        raise BadFiles({key: f"{store.where(key)} is compressed, {advice}." for key in packed})


def entries_of(store: Store, key: str, size: int) -> list[Entry]:
    piece = 1 << 12 if store.local_path(key) else 1 << 22
    return read_entries(open_key(store, key, size, piece), size)


def read_entries(file: IO[bytes], size: int) -> list[Entry]:
    """In the tar's order. One that is cut or damaged raises `TarError`."""
    entries = []
    try:
        with tarfile.open(fileobj=file, mode="r:", tarinfo=_Bounded) as archive:
            while info := archive.next():
                stored = 0 if info.issparse() else info.size
                if stored < 0 or info.offset_data + stored > size or archive.offset <= info.offset:
                    raise tarfile.ReadError(f"it ends inside {info.name}")
                names = [name for name in info.name.split("/") if name not in (".", "..")]
                if not info.isdir() and not any(map(is_clutter, names)):
                    entries.append(_entry(file, info))
            end = archive.offset
    except (ValueError, OverflowError, IndexError, RecursionError) as error:
        raise tarfile.ReadError(f"a header is damaged ({error})") from None
    file.seek(end)  # tarfile takes a cut or a damaged header for the end
    if file.read(BLOCK) != bytes(BLOCK):
        raise tarfile.ReadError(f"it is cut or damaged at byte {end}")
    if file.read(2 * tarfile.RECORDSIZE).lstrip(b"\0").find(b"ustar") in range(BLOCK):
        raise tarfile.ReadError("a second tar follows its end. Join tars with `tar -A`, not `cat`")
    return entries


def _entry(file: IO[bytes], info: tarfile.TarInfo) -> Entry:
    file.seek(info.offset_data - BLOCK)
    header_name = headers.name_field(file.read(BLOCK))
    has_bytes = info.isfile() and not info.issparse()
    is_class = has_bytes and info.name.lower().endswith(".cls")
    text = file.read(min(info.size, _LONGEST_CLASS)) if is_class else None
    return Entry(info.name, info.offset_data, info.size, header_name, text, has_bytes)
