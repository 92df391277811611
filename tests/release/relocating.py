"""Move a stored manifest to the folder in which a test has unpacked its data.

A manifest holds the absolute path of its data, under a checksum. A commit must not name a machine's
folders, so the stored manifests name ROOT instead. This module changes that path and the checksum,
and leaves every other byte as the release wrote it. It has its own copy of the released layout,
because a test that used dlexp's reader would follow a change of the layout and not catch it.
"""

import json
import math
import zlib

import numpy as np

ROOT = "/@root@"
ALIGNMENT = 64


def padded_size(size):
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def relocated(manifest, old_folder, new_folder):
    """Return the bytes of a manifest of 66ca9ff, with its data in another folder."""
    line = manifest[: manifest.index(b"\n") + 1]
    arrays = manifest[padded_size(len(line)) :]
    header = json.loads(line.decode().replace(str(old_folder), str(new_folder)))
    checksum, offset = zlib.crc32(json.dumps(header["about"]).encode()), 0
    for name, (dtype, shape) in header["layout"].items():
        size = np.dtype(dtype).itemsize * math.prod(shape)
        checksum = zlib.crc32(f"{name}{dtype}".encode(), checksum)
        checksum = zlib.crc32(arrays[offset : offset + size], checksum)
        offset += padded_size(size)
    line = json.dumps(header | {"crc": checksum}).encode() + b"\n"
    return line.ljust(padded_size(len(line)), b"\0") + arrays
