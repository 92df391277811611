"""Explain why Pillow cannot open a file, since Pillow itself only says "cannot identify"."""

import io
import re
from typing import NamedTuple

from PIL import Image, TiffImagePlugin

from dlexp.contracts import Bytes

_CONVERT = "Convert it to JPEG or PNG"
_AS_ARRAY = "Save it as .npy, and read that with dataset=records"
_INTACT_FORMATS = {
    rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)": f"HEIC, which Pillow cannot decode. {_CONVERT}",
    rb"\xff\x0a|....JXL ": f"JPEG XL, which Pillow cannot decode. {_CONVERT}",
    rb".{128}DICM": f"DICOM, which Pillow cannot decode. {_AS_ARRAY}",
    rb"v/1\x01": f"OpenEXR, which Pillow cannot decode. {_AS_ARRAY}",
    rb"\x93NUMPY": "a NumPy array. Read it with dataset=records, as a field of the kind array",
    rb"\x1f\x8b": "compressed with gzip, as an object with Content-Encoding: gzip is",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the image itself with `git lfs pull`",
}
_TIFF_NUMBER_TYPES = {1: "unsigned integers", 2: "signed integers", 3: "floats"}


class Diagnosis(NamedTuple):
    reason: str
    is_intact: bool
    """Whether the file is probably undamaged, but in a format that Pillow does not read."""


def why_unidentified(data: Bytes) -> Diagnosis:
    """Return the reason why `Image.open` refused a file, and whether the file seems intact.

    Args:
        data: The whole file.

    Example:
        why_unidentified(b"")  # Diagnosis(reason="the file is empty", is_intact=False)
    """
    if not len(data):
        return Diagnosis("the file is empty", False)
    start = bytes(data[:132])
    for magic, description in _INTACT_FORMATS.items():
        if re.match(magic, start, re.DOTALL):
            return Diagnosis(f"it is {description}", True)
    if re.match(rb"(?i)\s*<(!doctype )?html", start):
        return Diagnosis("it is an HTML page, and not an image", False)
    for name, (plugin, accepts) in Image.OPEN.items():
        if name in ("JPEG", "TIFF", "PNG") and accepts and accepts(start[:16]):
            try:
                # Call the plugin directly, because `Image.open` swallows its error.
                plugin(io.BytesIO(data), "")
            except Exception as error:
                return _diagnosis(name, str(error), data)
    return Diagnosis("it is not an image", False)


def _diagnosis(format: str, error: str, data: Bytes) -> Diagnosis:
    if format == "JPEG" and (bits := re.search(r"(12|16)-bit", error)):
        return Diagnosis(
            f"it is a JPEG with {bits[0]} samples, which Pillow cannot decode. Convert it to an "
            "8-bit JPEG or a 16-bit PNG",
            True,
        )
    if format == "TIFF" and re.search("unknown pixel mode|samples per pixel", error):
        return Diagnosis(
            f"it is a TIFF with {_tiff_pixels(data)}, which Pillow cannot decode. {_AS_ARRAY}", True
        )
    return Diagnosis(f"it is a {format} that is damaged ({error})", False)


def _tiff_pixels(data: Bytes) -> str:
    """Return the number of bands and the type of values that a TIFF's tags state."""
    file = io.BytesIO(data)
    is_big_tiff = 43 in data[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if is_big_tiff else 8))
    file.seek(tags.next)
    tags.load(file)
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
    numbers = _TIFF_NUMBER_TYPES.get(tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0], "values")
    return f"{bands} {'band' if bands == 1 else 'bands'} of {bits}-bit {numbers}"
