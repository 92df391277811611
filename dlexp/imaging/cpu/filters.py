"""Kernels that mix neighbouring pixels: sharpness, and torchvision's and Pillow's blurs."""

import math

import numpy as np

from dlexp.imaging import ops
from dlexp.imaging.cpu import codes
from dlexp.imaging.cpu.colour import blend
from dlexp.imaging.cpu.geometry import frame
from dlexp.index import Array
from dlexp.native import compiled_with

_compiled = compiled_with(blend, frame, codes, ops)
_NEGLIGIBLE = 6  # beyond this many sigmas, a weight is lost in float32's rounding


@_compiled
def sharpness(picture: Array, factor: float, out: Array) -> None:
    """Scale each level's distance from the result of Pillow's SMOOTH filter.

    That filter leaves the outermost pixels unchanged.
    """
    _, height, width = picture.shape
    frame(picture, 0, 0, codes.EDGE, np.zeros(3), out)
    sums = np.empty(width, np.int16)
    for c in range(3):
        for y in range(1, height - 1):
            above, row, below = picture[c, y - 1], picture[c, y], picture[c, y + 1]
            for x in range(width):
                sums[x] = above[x] + row[x] + below[x]
            line = out[c, y]
            for x in range(width - 2):
                total = np.uint16(sums[x] + sums[x + 1] + sums[x + 2] + 4 * row[x + 1] + 6)
                line[x + 1] = blend(np.int32(total // np.uint16(13)), row[x + 1], factor)


@_compiled
def _add_taps(values: Array, step: int, weights: Array, sums: Array) -> None:
    """Convolve along one axis: `sums[n]` becomes the sum of `weights[k] * values[n + k * step]`."""
    sums[:] = 0
    for k in range(len(weights)):
        shifted, weight = values[k * step :], weights[k]
        for n in range(len(sums)):
            sums[n] += weight * shifted[n]


@_compiled
def _bell(sigma: float, size: int) -> Array:
    """Return the normalised weights of a Gaussian of at most `size` taps."""
    radius = min(size // 2, int(_NEGLIGIBLE * sigma))
    weights = np.empty(2 * radius + 1, np.float32)
    for k in range(len(weights)):
        weights[k] = math.exp(-0.5 * ((k - radius) / sigma) ** 2)
    weights /= weights.sum()
    return weights


@_compiled
def gaussian_blur(picture: Array, sigma: float, wide: int, high: int, out: Array) -> None:
    """Blur as torchvision does, with a kernel of `wide` x `high` pixels.

    torchvision convolves once in two dimensions, and this kernel convolves along each axis in turn.
    A sum whose fraction is close to one half may therefore round to the neighbouring level.
    """
    across, down = _bell(sigma, wide), _bell(sigma, high)
    _, height, width = picture.shape
    step = width + len(across) - 1
    padded = np.empty((3, height + len(down) - 1, step), np.uint8)
    frame(picture, -(len(across) // 2), -(len(down) // 2), codes.REFLECT, np.zeros(3), padded)
    columns, sums = np.empty(step, np.float32), np.empty(width, np.float32)
    for c in range(3):
        plane = padded[c].ravel()
        for y in range(height):
            _add_taps(plane[y * step :], step, down, columns)
            _add_taps(columns, 1, across, sums)
            line = out[c, y]
            for x in range(width):
                line[x] = np.int32(sums[x] + np.float32(0.5))


@_compiled
def _box(sigma: float) -> Array:
    """Return the weights of a box filter that has the deviation `sigma` when it is applied thrice.

    The weights are in fixed point with 24 fraction bits. The two outer weights are a fraction of
    the others, which allows any radius (Gwosdek et al., SSVM 2011).
    """
    one, two, three = np.float32(1), np.float32(2), np.float32(3)
    variance = np.float32(sigma) * np.float32(sigma) / three
    whole = np.float32(np.floor((np.float32(math.sqrt(12.0 * variance + 1.0)) - 1.0) / 2.0))
    fraction = (two * whole + one) * (whole * (whole + one) - three * variance)
    radius = whole + fraction / (two * three * (variance - (whole + one) * (whole + one)))
    inner = 2 * int(radius) + 1
    weight = int(np.float32(1 << 24) / (radius * two + one))
    weights = np.full(inner + 2, weight, np.uint32)
    weights[0] = weights[-1] = ((1 << 24) - inner * weight) // 2
    return weights


@_compiled
def box_blur(picture: Array, sigma: float, out: Array) -> None:
    """Blur as Pillow's `GaussianBlur` does, with three box filters along each axis."""
    weights = _box(sigma)
    _, height, width = picture.shape
    margin, sums = len(weights) // 2, np.empty(width, np.uint32)
    for done in range(6):
        left, top = (margin, 0) if done < 3 else (0, margin)
        step = width + 2 * left
        padded = np.empty((3, height + 2 * top, step), np.uint8)
        frame(out if done else picture, -left, -top, codes.EDGE, np.zeros(3), padded)
        for c in range(3):
            plane = padded[c].ravel()
            for y in range(height):
                _add_taps(plane[y * step :], 1 if left else step, weights, sums)
                line = out[c, y]
                for x in range(width):
                    line[x] = np.uint32(sums[x] + (1 << 23)) >> 24
