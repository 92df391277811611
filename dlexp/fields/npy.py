"""Read the array in the bytes of an .npy or .npz file, without the copy that `numpy.load` makes."""

import bz2
import copy
import io
import lzma
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from dlexp.contracts import Bytes
from dlexp.errors import Unsupported
from dlexp.index import Array
from dlexp.runtime.process_state import ignoring

_HEADER_BYTES = 10_016  # NumPy refuses a longer header
_PIECE = 1 << 20
_UNBOUNDED = (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
"""zipfile decompresses these without a limit, so a few kilobytes can become gigabytes."""


class BadArray(Exception):
    """The bytes are no usable array. The message is the reason, and the caller adds the file."""


class ArrayTooLarge(BadArray, Unsupported):
    """The array may well be intact, but it is over the user's limit."""


class VolumeOptions(NamedTuple):
    """The options of the kind `volume`. Their config keys differ between the two datasets."""

    crop: list[int] | None
    random_crop: bool
    channels_last: bool
    max_bytes: float
    members: dict[str, str | None]
    """This maps a field's name to the array that it takes from an `.npz` file with several."""
    crop_key: str
    limit_key: str


def view(data: Bytes, member: str | None, max_bytes: float) -> Array:
    if data[:2] == b"PK":
        data = _unzipped(data, member, max_bytes)
    start = io.BytesIO(data[:_HEADER_BYTES])
    try:
        major, _ = npy.read_magic(start)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major}")
        # Version 3 is version 2 with UTF-8 field names, and records are refused below.
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        with ignoring("Reading `.npy` or `.npz` file required additional header"):
            shape, fortran, dtype = read(start)
    except Exception as error:  # also what Python's tokenizer raises on a damaged header
        raise BadArray(f"it is not a NumPy file ({str(error)[:100]})") from None
    if dtype.hasobject:
        raise BadArray("it holds Python objects, and dlexp unpickles nothing")
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise BadArray(f"a tensor cannot hold its type, {dtype}")
    size, there = math.prod(shape) * dtype.itemsize, len(data) - start.tell()
    if size > there or min(shape, default=0) < 0:
        raise BadArray(f"its header claims {list(shape)} of {dtype}, and it has {there} bytes")
    flat = np.frombuffer(data, dtype, math.prod(shape), start.tell())
    try:
        return flat.reshape(shape, order="F" if fortran else "C")
    # The shape has too many axes, or huge ones beside an empty one.
    except (ValueError, TypeError) as error:
        raise BadArray(f"its header claims the shape {list(shape)} ({error})") from None


def _unzipped(data: Bytes, member: str | None, max_bytes: float) -> Bytes:
    with _archive_errors(), zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        if member is None and len(members) == 1:
            (member,) = members
        if member not in members:
            raise BadArray(
                f"it holds {', '.join(members) or 'nothing'}. "
                "Choose with dataset.image_key and dataset.label_key"
            )
        if (size := members[member].file_size) > max_bytes:
            raise ArrayTooLarge(f"it claims {size / 1e6:,.0f} MB, over dataset.max_array_mb")
        return read_member(archive, members[member])


@contextmanager
def _archive_errors() -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        OSError,
        ValueError,
        RuntimeError,
        OverflowError,
        struct.error,
    ) as error:
        raise BadArray(f"it is a damaged archive ({error})") from None


def read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> memoryview:
    """Return a zip member's bytes, without ever unpacking more than its declared size."""
    data, done = np.empty(info.file_size, np.uint8).data, 0
    with _open_member(archive, info) as file:
        while done < len(data) and (count := file.readinto(data[done : done + _PIECE])):
            done += count
    if done < len(data) or (info.compress_type in _UNBOUNDED and zlib.crc32(data) != info.CRC):
        raise BadArray(f"it is a damaged archive ({info.filename} is not what its entry says)")
    return data


def _open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    if info.compress_type not in _UNBOUNDED:
        return archive.open(info)
    packed = copy.copy(info)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, info.compress_size
    del packed.CRC
    data = archive.read(packed)
    if info.compress_type == zipfile.ZIP_BZIP2:
        return bz2.open(io.BytesIO(data))
    # Rebuild a .lzma header. Zip puts a version and a length before LZMA's 5 bytes of properties,
    # while a .lzma file has the unpacked size after them.
    return lzma.open(io.BytesIO(data[4:9] + info.file_size.to_bytes(8, "little") + data[9:]))
