"""Find where a file's tokens begin, and their type, from its first bytes or a file beside it.

Each function raises `ValueError` with the reason if the file is damaged, and `Unsupported` if it is
intact but in another format or of another type.
"""

import io
import math
import re
import struct
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from dlexp.contracts import Read, Store
from dlexp.errors import Unsupported
from dlexp.fields.token_types import advice_on_type, why_not_tokens

_MEGATRON = struct.Struct("<9sQBQQ")
_FAIRSEQ_HEADER_BYTES = _MEGATRON.size - 8  # fairseq's header lacks Megatron's count of documents.
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLMC_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_LLMC_EVALUATION = 20240522
_LLMC_HEADER_BYTES = 1024
_DATATROVE_METADATA = re.compile(rb"[^\n]*\|([24])\r?\n(\d+)\s")

_SAVE_AS_NPY = "Load it with the tool that wrote it, and save the ids with numpy.save"
_UNPACK = "Unpack it first"
_FOREIGN = {
    rb"PK\x03\x04": ("a zip archive, as torch.save and numpy.savez write", _SAVE_AS_NPY),
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\x0a": ("a pickle", _SAVE_AS_NPY),
    rb".{4}\0{4}\{\"": ("a safetensors file", _SAVE_AS_NPY),
    rb"LITPKDS": ("a chunk of lit-gpt's PackedDataset", _SAVE_AS_NPY),
    rb"\x89HDF": ("an HDF5 file", _SAVE_AS_NPY),
    rb"PAR1": ("a Parquet file", "Use dataset=records, with a field of the kind tokens"),
    rb"\x1f\x8b\x08": ("compressed with gzip", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    rb"\xfd7zXZ": ("compressed with xz", _UNPACK),
    rb"version https://git-lfs": ("a Git LFS pointer", "Fetch the file with `git lfs pull`"),
}
"""Maps the first bytes of files that hold no token array to their format and some advice."""


class Layout(NamedTuple):
    format: str
    dtype: str
    offset: int
    """The position of the first token, in bytes."""
    tokens: int
    width: int = 0
    """The tokens in each row of an array that has several rows. It is 0 for a flat file."""


def of_megatron(store: Store, key: str, size: int) -> Layout:
    """Return the layout that a Megatron or fairseq .idx file gives for its .bin."""
    head = bytes(store.read(Read(key, 0, min(size, _MEGATRON.size))))
    if head.startswith(b"TNTIDX"):
        raise Unsupported(
            "it is an index in the lazy or cached format of fairseq and early Megatron. "
            "Preprocess the data again with --dataset-impl mmap"
        )
    if size < _MEGATRON.size:
        raise ValueError("it is too short for a Megatron index")
    magic, version, code, count, _ = _MEGATRON.unpack(head)
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise ValueError(
            f"byte 0 has the magic number {magic!r} and version {version}, not MMIDIDX 1"
        )
    # After the header come an int32 length and then an int64 byte offset for each sequence.
    if size == _FAIRSEQ_HEADER_BYTES + 12 * count:
        format, end, types = "fairseq", size, _MEGATRON_TYPES | {9: "uint32"}
    else:
        format, end, types = "megatron", _MEGATRON.size + 12 * count, _MEGATRON_TYPES
    if code not in types:
        raise Unsupported(f"byte 17 has the type {code}, which is no whole number")
    if end > size:
        raise ValueError(f"it claims {count:,} sequences, and is cut short")
    dtype, tokens = types[code], 0
    if count:
        (length,) = struct.unpack("<i", store.read(Read(key, end - 8 * count - 4, 4)))
        (offset,) = struct.unpack("<q", store.read(Read(key, end - 8, 8)))
        tokens = offset // np.dtype(dtype).itemsize + length
    return Layout(format, dtype, 0, tokens)


def of_datatrove(metadata: bytes) -> Layout | None:
    """Return the layout that a .ds.metadata file gives, or None if it tells no token size."""
    if (found := _DATATROVE_METADATA.match(metadata + b"\n")) is None:
        return None
    return Layout("datatrove", f"uint{8 * int(found[1])}", 0, int(found[2]))


def of_header(head: bytes) -> Layout | None:
    """Return the layout that a NumPy or llm.c header gives, or None if the file has no header."""
    if head.startswith(npy.MAGIC_PREFIX):
        return _of_numpy(head)
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (magic, version) in _LLMC_TYPES:
        return Layout("llm.c", _LLMC_TYPES[magic, version], _LLMC_HEADER_BYTES, count)
    if magic == _LLMC_EVALUATION:
        raise Unsupported(
            "it is an llm.c evaluation file, which holds questions and no plain tokens. Leave it "
            "out with a pattern in dataset.path"
        )
    if magic // 10_000 == 2024 and not any(head[12:_LLMC_HEADER_BYTES]):
        raise Unsupported(f"byte 0 has the magic number {magic} and version {version}, not llm.c's")
    for start, (what, advice) in _FOREIGN.items():
        if re.match(start, head, re.DOTALL):
            raise Unsupported(f"it is {what}, and no array of token ids. {advice}")
    return None


def of_bare_array(head: bytes, size: int, dtype: str | None, vocab_size: int | None) -> Layout:
    """Return the layout of a file without a header, if its first values fit `dataset.dtype`."""
    if dtype not in ("uint8", "int8") and _is_text(head):
        raise Unsupported(
            "it is text, and no array of token ids. To tokenize text, use dataset=records with "
            "dataset.tokenizer. To train on its bytes, set dataset.dtype=uint8"
        )
    if dtype is None:
        raise Unsupported(
            "it has no known header, and there is no .idx beside it. If it is a bare array, "
            + advice_on_type(head, size, "dataset.dtype", vocab_size)
        )
    if reason := why_not_tokens(head, size, dtype, vocab_size):
        advice = advice_on_type(head, size, "dataset.dtype", vocab_size)
        raise Unsupported(f"{reason}. To read it, {advice}")
    return Layout("bare", dtype, 0, size // np.dtype(dtype).itemsize)


def _is_text(head: bytes) -> bool:
    """Return whether the bytes are UTF-8 without control codes. The last character may be cut."""
    text = head.decode(errors="replace")[:-1]
    return len(text) >= 32 and re.search("[\0-\x08\x0e-\x1f\ufffd]", text) is None and " " in text


def _of_numpy(head: bytes) -> Layout:
    file = io.BytesIO(head)
    try:
        if npy.read_magic(file)[0] == 1:
            shape, fortran, dtype = npy.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = npy.read_array_header_2_0(file)
    except Exception as error:  # Python's tokenizer raises its own errors on a damaged header
        raise ValueError(f"its NumPy header is damaged ({str(error)[:100]})") from None
    if dtype.kind not in "iu" or not dtype.isnative or dtype == np.uint64 or fortran:
        raise Unsupported(
            f"it holds {dtype.str}, and tokens are little-endian integers in C order. Save it "
            "again as ids.astype('<i4', order='C'), or leave it out with a pattern in dataset.path"
        )
    sides = [side for side in shape if side != 1]
    width = sides[-1] if len(sides) > 1 else 0
    return Layout("npy", dtype.name, file.tell(), math.prod(shape), width)
