"""List the members of a tar file by reading its headers."""

import tarfile
from typing import IO, NamedTuple

from dlexp.errors import SampleError, UnsupportedFiles
from dlexp.formats.scan import Files, is_clutter
from dlexp.formats.tar import headers
from dlexp.formats.tar.headers import BLOCK

_LONGEST_HEADER = 1 << 20
_LONGEST_CLASS = 256
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tar.lz4")


class Entry(NamedTuple):
    """A member of a tar that is neither a folder nor hidden."""

    name: str
    offset: int
    size: int
    header_name: bytes
    """The name field of its header, which holds only a part of a long name."""
    text: bytes | None
    """The first bytes of a `.cls` member, and None for any other."""
    has_bytes: bool
    """False for a link, a device or a sparse file."""


class _Bounded(tarfile.TarInfo):
    """A `TarInfo` that refuses an absurd header size before `tarfile` allocates memory for it."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (self.type in b"LKxgX" and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError(f"a header claims {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def refuse_compressed(files: Files) -> None:
    """Raise `UnsupportedFiles` if any of the files is named like a compressed tar."""
    where = files.store.where
    if packed := [key for key in files.sizes if where(key).lower().endswith(_COMPRESSED)]:
        advice = "so no part of it can be read. Gunzip it, or the like"
        if len(packed) < len(files.sizes):
            advice += ", and end dataset.path in /*.tar to read the plain ones"
        raise UnsupportedFiles({key: f"{where(key)} is compressed, {advice}." for key in packed})


def entries_of(files: Files, key: str) -> list[Entry]:
    """Walk all the headers of one shard. Raise `SampleError` if it is cut or damaged."""
    try:
        return read_entries(files.open(key), files.sizes[key])
    except tarfile.TarError as error:
        where = files.store.where(key)
        raise SampleError(f"{where} is no whole, uncompressed tar file: {error}.") from None


def read_entries(file: IO[bytes], size: int) -> list[Entry]:
    """Return the members in the tar's order. Raise `TarError` if the tar is cut or damaged."""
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
    file.seek(end)  # tarfile takes a cut or damaged header for the end of the archive.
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
