"""See the array in the bytes of an .npy or .npz file, without `numpy.load`'s copy."""

import io
import math
import zipfile
import zlib

import numpy as np
from numpy.lib import format as npy

from dlexp.contracts import Bytes
from dlexp.index import Array
from dlexp.process_state import ignoring

_HEADER_BYTES = 10_016  # NumPy refuses a longer header


class BadArray(Exception):
    """The reason why some bytes are no usable array. The caller knows the key."""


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
    return flat.reshape(shape, order="F" if fortran else "C")


def _unzipped(data: Bytes, member: str | None, max_bytes: float) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if member is None and len(members) == 1:
                (member,) = members
            if member not in members:
                raise BadArray(
                    f"it holds {', '.join(members) or 'nothing'}. "
                    "Choose with dataset.image_key and dataset.label_key"
                )
            if (size := members[member].file_size) > max_bytes:
                raise BadArray(f"it claims {size / 1e6:,.0f} MB, over dataset.max_array_mb")
            with archive.open(members[member]) as file:
                return file.read(size)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise BadArray(f"it is a damaged archive ({error})") from None
