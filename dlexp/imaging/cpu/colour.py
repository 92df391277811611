"""Kernels that change the colour of each pixel, as Pillow's `ImageEnhance` and `ImageOps` do.

They take each picture as planes of 3 x N levels. They use float32 where Pillow does and float64
where Pillow does, because the precision decides how a level is rounded.
"""

import numpy as np

from dlexp.index import Array
from dlexp.native import compiled, inlined


@inlined
def blend(plain: int, value: int, factor: float) -> int:
    """Return the level that lies `factor` of the way from `plain` to `value`, clipped to a byte."""
    level = np.float32(plain) + np.float32(factor) * (np.float32(value) - np.float32(plain))
    return int(np.int32(min(max(level, np.float32(0)), np.float32(255))))


@inlined
def _luma(red: int, green: int, blue: int) -> int:
    """Return the luma of ITU-R BT.601, computed in fixed point with 16 fraction bits."""
    return int(np.int32(red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16)


@compiled
def from_grey(planes: Array, grey: int, factor: float, out: Array) -> None:
    """Scale each level's distance from `grey`, which changes the brightness or the contrast."""
    given, scaled = planes.ravel(), out.ravel()
    for n in range(len(given)):
        scaled[n] = blend(np.int32(grey), given[n], factor)


@compiled
def mean_luma(planes: Array) -> int:
    """Return the picture's mean luma, rounded to a level."""
    red, green, blue, total = planes[0], planes[1], planes[2], 0
    for n in range(len(red)):
        total += _luma(red[n], green[n], blue[n])
    return int(total / len(red) + 0.5)


@compiled
def saturation(planes: Array, factor: float, out: Array) -> None:
    """Scale each level's distance from the luma of its own pixel."""
    red, green, blue = planes[0], planes[1], planes[2]
    for c in range(3):
        given, scaled = planes[c], out[c]
        for n in range(len(given)):
            scaled[n] = blend(np.int32(_luma(red[n], green[n], blue[n])), given[n], factor)


@inlined
def _hue_of(red: float, green: float, blue: float, most: float, spread: float) -> int:
    """Return a colour's hue, in 255ths of a turn. `most` is its largest level."""
    r, g, b = (most - red) / spread, (most - green) / spread, (most - blue) / spread
    if red == most:
        sixths = np.float32(b - g)
    elif green == most:
        sixths = np.float32(2.0 + r - b)
    else:
        sixths = np.float32(4.0 + g - r)
    turns = sixths / 6.0 + 1.0
    return int(np.int32(np.float32(turns - np.floor(turns)) * 255.0))


@compiled
def hue(planes: Array, steps: int, out: Array) -> None:
    """Convert each pixel to 8-bit HSV, add `steps` to its hue, and convert it back."""
    reds, greens, blues = planes[0], planes[1], planes[2]
    new_reds, new_greens, new_blues = out[0], out[1], out[2]
    one = np.float32(1)
    for n in range(len(reds)):
        red, green, blue = np.float32(reds[n]), np.float32(greens[n]), np.float32(blues[n])
        most = max(red, green, blue)
        spread = most - min(red, green, blue)
        turned = np.int32(_hue_of(red, green, blue, most, max(spread, one)) + steps & 255)
        purity = np.float32(np.int32(spread / max(most, one) * 255.0) / 255.0)
        sixths = turned * 6.0 / 255.0
        sector = np.int32(sixths)
        part = np.float32(sixths - sector)
        top = np.int32(most)
        low = np.int32(most * (1.0 - purity) + 0.5)
        falling = np.int32(most * (1.0 - purity * part) + 0.5)
        rising = np.int32(most * (1.0 - purity * (1.0 - part)) + 0.5)
        new_reds[n] = _in_sector(sector, top, falling, low, rising)
        new_greens[n] = _in_sector(sector + 4, top, falling, low, rising)
        new_blues[n] = _in_sector(sector + 2, top, falling, low, rising)


@inlined
def _in_sector(sector: int, top: int, falling: int, low: int, rising: int) -> int:
    """Return the red level in one of the six sectors of the colour circle.

    Blue follows the same pattern two sectors ahead, and green four sectors ahead.
    """
    sector = sector - 6 if sector >= 6 else sector
    value = top
    value = falling if sector == 1 else value
    value = low if sector >> 1 == 1 else value
    return rising if sector == 4 else value


@compiled
def posterize(planes: Array, bits: int, out: Array) -> None:
    """Keep the highest `bits` bits of each level."""
    given, coarse, mask = planes.ravel(), out.ravel(), np.uint8(0xFF00 >> bits)
    for n in range(len(given)):
        coarse[n] = given[n] & mask


@compiled
def solarize(planes: Array, threshold: float, out: Array) -> None:
    """Invert the levels at or above the threshold."""
    given, changed, limit = planes.ravel(), out.ravel(), np.int16(_whole(threshold))
    for n in range(len(given)):
        changed[n] = given[n] if given[n] < limit else 255 - given[n]


@compiled
def solarize_add(planes: Array, threshold: float, addend: int, out: Array) -> None:
    """Add `addend` to the levels below the threshold."""
    given, changed, limit = planes.ravel(), out.ravel(), np.int16(_whole(threshold))
    for n in range(len(given)):
        changed[n] = min(given[n] + np.uint8(addend), 255) if given[n] < limit else given[n]


@inlined
def _whole(threshold: float) -> int:
    """Return the lowest whole level that is not below a threshold, from 0 to 256."""
    return int(np.ceil(min(max(threshold, 0.0), 256.0)))


@compiled
def autocontrast(planes: Array, out: Array) -> None:
    """Stretch each plane so that its darkest level becomes 0 and its lightest 255."""
    for c in range(3):
        given, stretched = planes[c], out[c]
        darkest, lightest = given[0], given[0]
        for n in range(len(given)):
            darkest, lightest = min(darkest, given[n]), max(lightest, given[n])
        scale, offset = 1.0, 0.0
        if darkest < lightest:
            scale = 255.0 / (lightest - darkest)
            offset = -float(darkest) * scale
        for n in range(len(given)):
            stretched[n] = np.int32(np.int32(given[n]) * scale + offset)


@compiled
def equalize(planes: Array, out: Array) -> None:
    """Equalise the histogram of each plane."""
    counts, table = np.empty((4, 256), np.int32), np.empty(256, np.uint8)
    for c in range(3):
        given, spread = planes[c], out[c]
        counts[:] = 0
        # There are four histograms, because equal neighbours would stall on a single counter.
        for n in range(len(given)):
            counts[n & 3, given[n]] += 1
        lightest = 0
        for level in range(256):
            counts[0, level] += counts[1, level] + counts[2, level] + counts[3, level]
            lightest = counts[0, level] or lightest
        step = (len(given) - lightest) // 255
        below = step // 2
        for level in range(256):
            table[level] = min(below // step, 255) if step else level
            below += counts[0, level]
        for n in range(len(given)):
            spread[n] = table[given[n]]
