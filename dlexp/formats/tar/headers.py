"""Check the tar headers read with a sample against the index, and parse the sample's label."""

import zlib
from typing import NamedTuple

from dlexp.contracts import Bytes

BLOCK = 512
"""A tar header's size. It lies just before its member's bytes, which are padded to this size."""
LONGEST_LABEL = 64
_LARGEST_OCTAL_SIZE = 8**11 - 1
_WHOLE_NAME = 90  # The name field has 100 bytes, some of which a prefix such as "./" may take.


class Member(NamedTuple):
    """One sample of a shard: where its image is stored, and its label."""

    name: str
    offset: int
    size: int
    label: int
    label_offset: int
    """The offset of the `.cls` data, or -1 if there is no numeric label to read with the image."""
    stamp: int


def name_field(header: Bytes) -> bytes:
    """Return the name field, which holds all of a short name and a part of a long one."""
    return bytes(header[:100]).rstrip(b"\0")


def stamp(image_name: bytes, label_name: bytes) -> int:
    """Return a checksum of the name fields in a sample's two headers."""
    return zlib.crc32(image_name + b"/" + label_name)


def class_number(text: Bytes) -> int | None:
    try:
        label = int(bytes(text))
    except ValueError:
        return None
    return label if abs(label) < 2**63 else None


def _size_field(header: Bytes) -> int | None:
    try:
        return int(bytes(header[124:136]).strip(b"\0 ") or b"0", 8)
    except ValueError:
        return None


def is_header_of(header: Bytes, name: str, size: int) -> bool:
    """Return whether the header is that of this member. Only short ASCII names are compared."""
    if _size_field(header) != size:
        return size > _LARGEST_OCTAL_SIZE
    if len(name) > _WHOLE_NAME or not name.isascii():
        return True
    return name_field(header).endswith(name.rpartition("/")[2].encode())


def label_as_read(
    data: memoryview, start: int, offset: int, size: int, label_offset: int, expected: int
) -> int | None:
    """Return an image's label from the bytes just read, or None if they contradict the index.

    `data` holds the shard's bytes from the offset `start` on. `offset`, `size` and `label_offset`
    come from the sample's `Member`, and `expected` is its `stamp`. The label is -1 if
    `label_offset` is.
    """
    header = data[offset - start - BLOCK : offset - start]
    if _size_field(header) != size:
        return None
    if label_offset < 0:
        return -1 if stamp(name_field(header), b"") == expected else None
    at = label_offset - start
    label_header = data[at - BLOCK : at]
    if stamp(name_field(header), name_field(label_header)) != expected:
        return None
    return class_number(data[at : at + min(_size_field(label_header) or 0, LONGEST_LABEL)])
