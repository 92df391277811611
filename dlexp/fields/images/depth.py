"""Scale pictures with more than 8 bits a value down to 8.

Pillow's `convert` clips one-band pictures to 0..255, which turns most of them white or black. Of a
16-bit colour picture it keeps each value's high byte, and so does dlexp for 16-bit grey.
"""

from importlib import import_module

import numpy as np
from PIL import Image, TiffImagePlugin

from dlexp.contracts import Bytes
from dlexp.errors import Unsupported
from dlexp.index import Array

PixelRange = tuple[float, float]
"""The stored values that become black and white, as `dataset.pixel_range` gives them."""
DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
"""Pillow's modes with one band of more than 8 bits."""
SCALED = (
    "image(s) have 16-bit pixels, which are scaled to 8 bits from their whole range. If they use "
    "only a part of it and come out dark, set dataset.pixel_range, such as [0,4095]."
)

_PNG_BITS, _PNG_COLOUR_TYPE = 24, 25  # byte positions
_TIFF_WHITE_IS_ZERO, _TIFF_PLANAR = 0, 2


def may_be_deep(data: Bytes) -> bool:
    """Return whether a file can have one of `DEEP_MODES`, from its first bytes alone."""
    if data[0] == 0x89:  # PNG
        return data[_PNG_BITS : _PNG_COLOUR_TYPE + 1] == b"\x10\0"  # 16 bits of grey
    return data[0] not in b"\xffRBG"  # These are the first bytes of JPEG, WebP, BMP and GIF.


def to_8_bits(image: Image.Image, data: Bytes, pixel_range: PixelRange | None) -> Image.Image:
    """Return the picture in a mode that `convert` handles rightly. Most are returned as they are.

    Args:
        image: The opened picture.
        data: Its file.
        pixel_range: The values that become 0 and 255. Without it, floats and signed or 32-bit
            integers raise `Unsupported`, because nothing tells their range.

    Example:
        rgb = to_8_bits(Image.open(io.BytesIO(data)), data, (0, 4095)).convert("RGB")
    """
    if image.mode not in DEEP_MODES:
        if pixel_range and _is_16_bit_colour(image, data):
            return Image.fromarray(_scaled(_colour_values(image, data), pixel_range))
        return image
    values, tags = stored_values(image, data), getattr(image, "tag_v2", {})
    if pixel_range:
        levels = _scaled(values, pixel_range)
    elif image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]  # TIFF also has 12
        levels = (values >> (bits - 8)).astype(np.uint8)
    else:
        raise Unsupported(_no_range(values))
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO:
        levels = 255 - levels  # Pillow does this only up to 8 bits
    return Image.fromarray(levels)


def stored_values(image: Image.Image, data: Bytes) -> Array:
    """Return a picture's numbers, such as its palette indices, with all their bits.

    Args:
        image: The opened picture, as in `stored_values(Image.open(io.BytesIO(data)), data)`.
        data: Its file.
    """
    if _is_16_bit_colour(image, data):
        return _colour_values(image, data)
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "I" and tags and tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1:
        return values.view(np.uint32)  # Pillow reads unsigned 32-bit values as signed
    return values != 0 if image.mode == "1" else values  # Pillow's True is the byte 255


def _no_range(values: Array) -> str:
    kind = "floats" if values.dtype.kind == "f" else "signed or 32-bit integers"
    finite = values[np.isfinite(values)]
    found = f" (here from {finite.min():g} to {finite.max():g})" if finite.size else ""
    return (
        f"its pixels are {kind}{found}, and nothing tells their range. Give the values of black "
        "and white in all such pictures, as in 'dataset.pixel_range=[0,1]'"
    )


def _scaled(values: Array, pixel_range: PixelRange) -> Array:
    """Map the range to 0..255. Values outside it are clipped, and NaN is black."""
    black, white = pixel_range
    levels = np.fmin(np.fmax(values.astype(np.float32), black), white)
    scaled: Array = np.rint((levels - black) * (255 / (white - black))).astype(np.uint8)
    return scaled


def _is_16_bit_colour(image: Image.Image, data: Bytes) -> bool:
    if image.mode not in ("RGB", "RGBA", "RGBX"):
        return False
    if image.format == "PNG":
        return data[_PNG_BITS] == 16
    return bool(getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (8,))[0] == 16)


def _colour_values(image: Image.Image, data: Bytes) -> Array:
    """Decode all 16 bits of a PNG or TIFF, where Pillow would keep only the high byte."""
    imagecodecs = import_module("imagecodecs")
    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode
    values: Array = decode(data)
    if getattr(image, "tag_v2", {}).get(TiffImagePlugin.PLANAR_CONFIGURATION) == _TIFF_PLANAR:
        values = np.moveaxis(values, 0, -1)
    return values[..., :3] if values.shape[-1] >= 3 else values[..., 0]  # without alpha
