"""Tell from a file's first bytes what it is, where Pillow's answer would mislead."""

import io
import re

from PIL import Image

from dlexp.contracts import Bytes

DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
"""Pillow's `convert` clips their values to 0..255, and does not scale them."""
_FOREIGN = {
    rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)": "HEIC, which Pillow cannot decode by itself",
    rb"\xff\x0a|....JXL ": "JPEG XL, which Pillow cannot decode by itself",
    rb"\x1f\x8b": "compressed with gzip, as an object with Content-Encoding: gzip is",
    rb"version https://git-lfs": "a Git LFS pointer, and not the image itself",
    rb"(?i)\s*<(!doctype )?html": "an HTML page, and not an image",
}


def may_be_deep(data: Bytes) -> bool:
    """Whether it can have one of `DEEP_MODES`. This runs for every file, and opens none."""
    if data[0] == 0x89:  # PNG
        return data[24:26] == b"\x10\0"  # 16 bits of grey
    return data[0] not in b"\xffRBG"  # JPEG, WebP, BMP and GIF


def why_unidentified(data: Bytes) -> str:
    """`Image.open` drops the reason that a format's plugin gave."""
    if not len(data):
        return "the file is empty"
    start = bytes(data[:64])
    for magic, kind in _FOREIGN.items():
        if re.match(magic, start, re.DOTALL):
            return f"it is {kind}"
    for name, (plugin, accepts) in Image.OPEN.items():
        if name in ("JPEG", "TIFF", "PNG") and accepts and accepts(start[:16]):
            try:
                plugin(io.BytesIO(data), "")
            except Exception as error:
                return (
                    f"it is a {name} that is damaged, or has bands or bits that Pillow cannot "
                    f"decode ({error})"
                )
    return "it is not an image"
