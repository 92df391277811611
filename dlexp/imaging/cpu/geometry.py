"""Kernels that move pixels: crops, padding, flips and Pillow's affine `transform`."""

import math

import numpy as np

from dlexp.imaging import ops
from dlexp.imaging.cpu import codes
from dlexp.index import Array
from dlexp.native import array_at, compiled_with, copy_bytes, inlined

_compiled = compiled_with(codes, ops)
_MARGIN = 2  # a bicubic filter reads this many pixels past the edge


@inlined
def _padded(position: int, size: int, padding: int) -> int:
    """Map a position in the padded picture to a row or column, or to -1 for the fill colour."""
    if 0 <= position < size:
        return position
    if padding == codes.CONSTANT:
        return -1
    if padding == codes.EDGE or size == 1:
        return 0 if position < 0 else size - 1
    twice = 1 if padding == codes.SYMMETRIC else 0  # symmetric padding repeats the edge pixel
    period = 2 * (size - 1 + twice)
    position %= period
    return position if position < size else period - twice - position


@_compiled
def frame(picture: Array, left: int, top: int, padding: int, fill: Array, out: Array) -> None:
    """Copy the box at (left, top) into `out`, and pad where the box leaves the picture."""
    _, height, width = picture.shape
    wide = out.shape[2]
    start = min(max(-left, 0), wide)
    stop = min(max(width - left, start), wide)
    for c in range(3):
        value = np.uint8(fill[c])
        for y in range(out.shape[1]):
            row = _padded(top + y, height, padding)
            if row < 0:
                out[c, y] = value
                continue
            source = np.int64(picture.ctypes.data) + (c * height + row) * width + left
            target = np.int64(out.ctypes.data) + (c * out.shape[1] + y) * wide
            copy_bytes(target + start, source + start, stop - start)
            for n in range(start + wide - stop):
                x = n if n < start else n - start + stop
                column = _padded(left + x, width, padding)
                out[c, y, x] = value if column < 0 else picture[c, row, column]


@_compiled
def mirror(picture: Array, out: Array) -> None:
    width = picture.shape[2]
    given, mirrored = picture.reshape(-1, width), out.reshape(-1, width)
    for y in range(len(given)):
        for x in range(width):
            mirrored[y, x] = given[y, np.uint64(width - 1 - x)]


@_compiled
def upside_down(picture: Array, out: Array) -> None:
    _, height, width = picture.shape
    for c in range(3):
        for y in range(height):
            for x in range(width):
                out[c, y, x] = picture[c, height - 1 - y, x]


@inlined
def _fixed(value: float) -> int:
    """Convert a number to fixed point with 16 fraction bits."""
    return math.floor(value * 65536.0 + 0.5)


@_compiled
def _fits_fixed_point(m: Array, width: int, height: int) -> bool:
    """Tell whether the matrix maps every corner into the range of 16.16 fixed point."""
    farthest = 0.0
    for x, y in ((0, 0), (width, 0), (0, height), (width, height)):
        farthest = max(farthest, abs(x * m[0] + y * m[1] + m[2]), abs(x * m[3] + y * m[4] + m[5]))
    return farthest < 32768


@_compiled
def _nearest(picture: Array, m: Array, fill: Array, out: Array) -> None:
    """Warp with the nearest-neighbour filter.

    Pillow adds up its coordinates in 16.16 fixed point, unless they are too large or the matrix
    only scales and shifts. This kernel accumulates the same rounding errors, so it picks the same
    pixels.
    """
    _, height, width = picture.shape
    _, high, wide = out.shape
    fixed = (m[1] != 0 or m[3] != 0) and _fits_fixed_point(m, wide, high)
    a, b, d, e = m[0], m[1], m[3], m[4]
    if fixed:  # float64 holds these fixed-point numbers and their sums exactly
        a, b, d, e = _fixed(a) / 65536, _fixed(b) / 65536, _fixed(d) / 65536, _fixed(e) / 65536
        row_x = _fixed(m[2] + m[0] * 0.5 + m[1] * 0.5) / 65536
        row_y = _fixed(m[5] + m[3] * 0.5 + m[4] * 0.5) / 65536
    else:
        row_x, row_y = m[2] + b * 0.5 + a * 0.5, m[5] + e * 0.5 + d * 0.5
    planes = picture.reshape(3, -1)
    red, green, blue = np.uint8(fill[0]), np.uint8(fill[1]), np.uint8(fill[2])
    for y in range(high):
        u, v = row_x, row_y
        for x in range(wide):
            if 0 <= u < width and 0 <= v < height:
                at = np.uint64(int(v) * width + int(u))
                out[0, y, x], out[1, y, x], out[2, y, x] = (
                    planes[0, at],
                    planes[1, at],
                    planes[2, at],
                )
            else:
                out[0, y, x], out[1, y, x], out[2, y, x] = red, green, blue
            u, v = u + a, v + d
        row_x, row_y = row_x + b, row_y + e


@inlined
def _cubic(a: float, b: float, c: float, d: float, t: float) -> float:
    """Interpolate between `b` and `c`, with the floating-point operations in Pillow's order."""
    return b + t * ((c - a) + t * ((2 * (a - b) + c - d) + t * (b - a - c + d)))


@inlined
def _byte(word: int, n: int) -> float:
    return float(np.int32(word >> 8 * n & 255))


@inlined
def _cubic_of(word: int, t: float) -> float:
    return float(_cubic(_byte(word, 0), _byte(word, 1), _byte(word, 2), _byte(word, 3), t))


@inlined
def _linear_of(word: int, t: float) -> float:
    return float(_byte(word, 1) + (_byte(word, 2) - _byte(word, 1)) * t)


@_compiled
def _interpolated(picture: Array, m: Array, cubic: bool, fill: Array, out: Array) -> None:
    """Warp with the bilinear or bicubic filter.

    For each output row, the kernel first gathers the 4 x 4 neighbourhood of each pixel into four
    words. LLVM can then vectorise the interpolation.
    """
    _, height, width = picture.shape
    wide, step = out.shape[2], width + 2 * _MARGIN
    padded = np.empty((3, height + 2 * _MARGIN, step), np.uint8)
    frame(picture, -_MARGIN, -_MARGIN, codes.EDGE, fill, padded)
    corners, dx, dy = np.empty(wide, np.int32), np.empty(wide), np.empty(wide)
    words = np.zeros((4, wide), np.uint32)
    a, b, c, d, e, f = m[0], m[1], m[2], m[3], m[4], m[5]
    for y in range(out.shape[1]):
        for x in range(wide):
            middle = np.int32(x) + 0.5
            u, v = a * middle + b * (y + 0.5) + c, d * middle + e * (y + 0.5) + f
            inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
            left, top = np.floor(u - 0.5), np.floor(v - 0.5)
            dx[x], dy[x] = u - 0.5 - left, v - 0.5 - top
            corners[x] = np.int32((top + 1) * step + left + 1 if inside else -1.0)
        for plane in range(3):
            start, value = np.int64(padded[plane].ctypes.data), fill[plane]
            for x in range(wide):
                if corners[x] >= 0:
                    for row in range(4):
                        words[row, x] = array_at(start + corners[x] + row * step, 1, np.uint32)[0]
            line = out[plane, y]
            if cubic:
                for x in range(wide):
                    first, second = _cubic_of(words[0, x], dx[x]), _cubic_of(words[1, x], dx[x])
                    third, fourth = _cubic_of(words[2, x], dx[x]), _cubic_of(words[3, x], dx[x])
                    level = min(max(_cubic(first, second, third, fourth, dy[x]), 0.0), 255.0)
                    line[x] = np.int32(level if corners[x] >= 0 else value)
            else:
                for x in range(wide):
                    upper, lower = _linear_of(words[1, x], dx[x]), _linear_of(words[2, x], dx[x])
                    level = upper + (lower - upper) * dy[x]
                    line[x] = np.int32(level if corners[x] >= 0 else value)
    padded[0, 0, 0] = 0  # this last use stops numba from freeing the array too early


@_compiled
def affine(picture: Array, matrix: Array, kind: int, fill: Array, out: Array) -> None:
    """Give each pixel of `out` the picture's value at the point to which `matrix` maps it."""
    if kind == codes.NEAREST:
        _nearest(picture, matrix, fill, out)
    else:
        _interpolated(picture, matrix, kind == codes.BICUBIC, fill, out)
