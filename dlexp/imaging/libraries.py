"""Decode a whole file with a library that releases the GIL, if it gives Pillow's pixels."""

from importlib import import_module

import simplejpeg
from PIL import Image

from dlexp.index import Array

Encoded = bytes | memoryview
_COLOUR_SPACES = {"YCbCr", "Gray", "RGB"}  # simplejpeg converts CMYK differently from Pillow


def library_for(header: Image.Image) -> str | None:
    """Name the library that decodes a file with this header, or return None if only Pillow does."""
    if header.format in ("JPEG", "MPO"):
        return "libjpeg"
    if header.format == "WEBP" and not getattr(header, "is_animated", False):
        return "libwebp"
    return None


def decode(data: Encoded, header: Image.Image) -> Array | None:
    """Decode a file to H x W x 3, or return None to leave it to Pillow.

    The result is None for a format that no library here takes, and for a file with any flaw.

    Args:
        data: The bytes of the file.
        header: The same file as `Image.open` returned it.

    Example:
        pixels = decode(data, Image.open(io.BytesIO(data)))
    """
    library = library_for(header)
    pixels: Array | None = None
    try:
        if library == "libjpeg":
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours in _COLOUR_SPACES and (width, height) == header.size:
                pixels = simplejpeg.decode_jpeg(data)
        elif library == "libwebp":
            pixels = import_module("imagecodecs").webp_decode(data, hasalpha=False)
    except (ValueError, KeyError, RuntimeError):  # simplejpeg raises KeyError for rare subsamplings
        return None
    return pixels if pixels is not None and pixels.shape == (*header.size[::-1], 3) else None
