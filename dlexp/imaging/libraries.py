"""Decode a whole file with a library that releases the GIL, where that gives Pillow's pixels."""

from importlib import import_module

import simplejpeg
from PIL import Image

from dlexp.index import Array

Encoded = bytes | memoryview
_COLOUR_SPACES = {"YCbCr", "Gray", "RGB"}  # CMYK is converted differently from Pillow


def library_for(header: Image.Image) -> str | None:
    """Return the library for a file that Pillow has opened, or None if it is Pillow's own."""
    if header.format in ("JPEG", "MPO"):
        return "libjpeg"
    if header.format == "WEBP" and not getattr(header, "is_animated", False):
        return "libwebp"
    return None


def decode(data: Encoded, header: Image.Image) -> Array | None:
    """Return H x W x 3, or None for a file that has any flaw, or that is Pillow's to decode."""
    library = library_for(header)
    pixels: Array | None = None
    try:
        if library == "libjpeg":
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours in _COLOUR_SPACES and (width, height) == header.size:
                pixels = simplejpeg.decode_jpeg(data)
        elif library == "libwebp":
            pixels = import_module("imagecodecs").webp_decode(data, hasalpha=False)
    except (ValueError, KeyError, RuntimeError):  # KeyError: a subsampling that has no name there
        return None
    return pixels if pixels is not None and pixels.shape == (*header.size[::-1], 3) else None
