"""Find where a file's tokens begin, and their type, from a few bytes of it or of its .idx."""

import io
import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from dlexp.contracts import Read, Store

_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLMC_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_LLMC_EVALUATION = 20240522
_HEAD = 1024


class Layout(NamedTuple):
    format: str
    dtype: str
    offset: int
    tokens: int


def of_megatron(store: Store, key: str, size: int) -> Layout:
    """From a .idx. Raise `ValueError` with the reason if it is none."""
    if size < _MEGATRON.size:
        raise ValueError("it is too short for a Megatron index")
    magic, version, code, count, _ = _MEGATRON.unpack(store.read(Read(key, 0, _MEGATRON.size)))
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise ValueError(
            f"byte 0 has the magic number {magic!r} and version {version}, not MMIDIDX 1"
        )
    if code not in _MEGATRON_TYPES:
        raise ValueError(f"byte 17 has the type {code}, which is no whole number")
    if (end := _MEGATRON.size + 12 * count) > size:
        raise ValueError(f"it claims {count:,} sequences, and is cut short")
    dtype, tokens = _MEGATRON_TYPES[code], 0
    if count:
        (length,) = struct.unpack("<i", store.read(Read(key, end - 8 * count - 4, 4)))
        (offset,) = struct.unpack("<q", store.read(Read(key, end - 8, 8)))
        tokens = offset // np.dtype(dtype).itemsize + length
    return Layout("megatron", dtype, 0, tokens)


def of_file(store: Store, key: str, size: int, dtype: str | None) -> Layout:
    """From the file's own start. Raise `ValueError` with the reason if that says nothing."""
    head = bytes(store.read(Read(key, 0, min(size, _HEAD))))
    if head.startswith(npy.MAGIC_PREFIX):
        return _of_numpy(head)
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (magic, version) in _LLMC_TYPES:
        return Layout("llm.c", _LLMC_TYPES[magic, version], _HEAD, count)
    if magic == _LLMC_EVALUATION:
        raise ValueError(
            "it is an llm.c evaluation file, which holds questions and no plain tokens"
        )
    if magic // 10_000 == 2024 and not any(head[12:]):
        raise ValueError(f"byte 0 has the magic number {magic} and version {version}, not llm.c's")
    if dtype is None:
        raise ValueError(
            f"byte 0 has no known magic number ({magic}), and there is no .idx beside it. If it is "
            "a bare array, set dataset.dtype, such as uint16"
        )
    return Layout("bare", dtype, 0, size // np.dtype(dtype).itemsize)


def _of_numpy(head: bytes) -> Layout:
    file = io.BytesIO(head)
    try:
        first = npy.read_magic(file)[0] == 1
        shape, fortran, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
            file
        )
    except Exception as error:  # also what Python's tokenizer raises on a damaged header
        raise ValueError(f"its NumPy header is damaged ({str(error)[:100]})") from None
    if dtype.kind not in "iu" or not dtype.isnative or dtype == np.uint64 or fortran:
        raise ValueError(f"it holds {dtype.str}, and tokens are little-endian integers in C order")
    return Layout("npy", dtype.name, file.tell(), math.prod(shape))
