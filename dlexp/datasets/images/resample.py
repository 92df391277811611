"""Crop, resize, flip and normalise in one pass that holds no GIL and allocates almost nothing.

The filter is Pillow's antialiased bilinear one. Only the output pixels are computed, and each
output row is finished while its inputs are still in the CPU's first-level cache. Pillow rounds
between its two passes and this does not, so a pixel can differ from Pillow's by one grey level.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dlexp.native import fence, kernel, stream_bytes

Array = np.ndarray[Any, Any]
_compiled = kernel(fastmath={"contract"})

# Output rows that are filtered together. The horizontal filter is the same for every row, so
# with these rows side by side it becomes whole-vector arithmetic.
LANES = 8


@intrinsic
def _transpose(_: Any, source: Any, at: Any, step: Any, target: Any, to: Any, stride: Any) -> Any:
    """Move an 8 x 8 tile of floats, rows to columns. LLVM does not find these shuffles itself."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), LANES)

        def row(first: int, i: int) -> Any:
            array, start, gap = args[first : first + 3]
            data = context.make_array(signature.args[first])(context, builder, array).data
            offset = builder.add(start, builder.mul(gap, gap.type(i)))
            return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())

        def shuffle(a: Any, b: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), LANES)(lanes))

        rows = [builder.load(row(0, i), align=4, typ=vector) for i in range(LANES)]
        for gap, low, high in (
            (1, [0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15]),
            (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
            (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
        ):
            rows = [
                shuffle(rows[i & ~gap], rows[i | gap], high if i & gap else low)
                for i in range(LANES)
            ]
        for i, value in enumerate(rows):
            builder.store(value, row(3, i), align=4)
        return context.get_dummy_value()

    index = numba.int64
    return numba.void(source, index, index, target, index, index), generate


@intrinsic
def _mix(_: Any, source: Any, at: Any, weight: Any, target: Any, to: Any) -> Any:
    """target[to : to + 24] += weight * source[at : at + 24]: one RGB pixel of eight rows."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), 3 * LANES)

        def address(first: int) -> Any:
            data = context.make_array(signature.args[first])(context, builder, args[first]).data
            return builder.bitcast(builder.gep(data, [args[first + 1]]), vector.as_pointer())

        one = builder.insert_element(vector(None), args[2], ir.IntType(32)(0))
        every = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), 3 * LANES)(None))
        term = builder.fmul(builder.load(address(0), align=4, typ=vector), every)
        total = builder.fadd(builder.load(address(3), align=4, typ=vector), term)
        builder.store(total, address(3), align=4)
        return context.get_dummy_value()

    return numba.void(source, numba.int64, numba.float32, target, numba.int64), generate


@_compiled
def _filter(start: int, length: int, resized: int, origin: int, size: int) -> tuple[Array, Array]:
    """For each output position along one axis: its first input position, and the weights.

    Every position gets the same number of weights, padded with zeros inside the input span.
    """
    scale = length / resized
    support = max(scale, 1.0)
    taps = min(int(np.ceil(2 * support)), length)
    first = np.empty(size, np.int64)
    weights = np.empty((size, taps), np.float32)
    for i in range(size):
        centre = (origin + i + 0.5) * scale
        low = min(max(int(centre - support + 0.5), 0), length - taps)
        total = 0.0
        for k in range(taps):
            weights[i, k] = max(0.0, 1.0 - abs(low + k + 0.5 - centre) / support)
            total += weights[i, k]
        for k in range(taps):
            weights[i, k] /= total
        first[i] = start + low
    return first, weights


@_compiled
def reach(span: tuple[int, int, int, int], size: int) -> tuple[int, int]:
    """The input positions, along one axis, that `size` outputs are made from."""
    start, length, resized, origin = span
    scale = length / resized
    support = max(scale, 1.0)
    low = int((origin + 0.5) * scale - support) - 1
    high = int((origin + size - 0.5) * scale + support) + 2
    return start + max(low, 0), start + min(high, length)


@_compiled
def normalise(crop: Array, affine: Array, out: Array) -> None:
    """The last step of `resample`, for a channel in each row."""
    line_buffer = np.empty(256, out.dtype)
    for c in range(3):
        g, b = affine[0, c], affine[1, c]
        for at in range(0, crop.shape[1], len(line_buffer)):
            line = crop[c, at : at + len(line_buffer)]
            for x in range(len(line)):
                line_buffer[x] = np.float32(line[x]) * g + b
            target = np.int64(out.ctypes.data) + c * out.strides[0] + at * out.itemsize
            stream_bytes(target, np.int64(line_buffer.ctypes.data), len(line) * out.itemsize)
    line_buffer[0] = 0  # or numba would free it once its address is taken
    fence()


@_compiled
def _blend_rows(rows: Array, top: int, left: int, weights: Array, out: Array) -> None:
    """The vertical filter for one output row, up to three input rows at a time."""
    n, last = len(out), len(weights) - 1
    zero = np.float32(0)
    for k in range(0, last + 1, 3):
        a = rows[top + k, left : left + n]
        b = rows[top + min(k + 1, last), left : left + n]
        c = rows[top + min(k + 2, last), left : left + n]
        wa = weights[k]
        wb = weights[k + 1] if k + 1 <= last else zero
        wc = weights[k + 2] if k + 2 <= last else zero
        if k == 0:
            for x in range(n):
                out[x] = wa * np.float32(a[x]) + wb * np.float32(b[x]) + wc * np.float32(c[x])
        else:
            for x in range(n):
                out[x] += wa * np.float32(a[x]) + wb * np.float32(b[x]) + wc * np.float32(c[x])


@_compiled
def resample(
    pixels: Array,
    across: tuple[int, int, int, int],
    down: tuple[int, int, int, int],
    flip: bool,
    affine: Array,
    out: Array,
) -> None:
    """Write `round(view of pixels) * affine[0] + affine[1]` to `out`.

    Both are contiguous: `pixels` uint8, H x W x 3, and `out` 3 x size x size. `across` and `down`
    are `AxisCrop`s, and only their `reach` of `pixels` matters. Bounds are not checked.
    """
    size = out.shape[1]
    columns, column_weights = _filter(across[0], across[1], across[2], across[3], size)
    tops, row_weights = _filter(down[0], down[1], down[2], down[3], size)
    rows = pixels.reshape(pixels.shape[0], pixels.shape[1] * 3)
    taps = column_weights.shape[1]
    left = columns[0]
    width = 3 * (columns[size - 1] + taps - left)
    wide = -(-width // LANES) * LANES
    padded = -(-size // LANES) * LANES

    band = np.zeros(LANES * wide, np.float32)  # [row, x, channel]
    turned = np.empty(wide * LANES, np.float32)  # [x, channel, row]
    narrow = np.empty(padded * 3 * LANES, np.float32)  # [output x, channel, row]
    planes = np.empty(LANES * padded, np.float32)  # [row, output x] of one channel
    line_buffer = np.empty(size, out.dtype)

    for y in range(0, size, LANES):
        count = min(LANES, size - y)
        for r in range(count):
            blended = band[r * wide : r * wide + width]
            _blend_rows(rows, tops[y + r], 3 * left, row_weights[y + r], blended)
        for x in range(0, wide, LANES):
            _transpose(band, x, wide, turned, x * LANES, LANES)
        narrow[:] = 0
        for k in range(taps):
            for x in range(size):
                to = (size - 1 - x if flip else x) * 3 * LANES
                _mix(turned, (columns[x] - left + k) * 3 * LANES, column_weights[x, k], narrow, to)
        for c in range(3):
            for x in range(0, padded, LANES):
                _transpose(narrow, (3 * x + c) * LANES, 3 * LANES, planes, x, padded)
            g, b = affine[0, c], affine[1, c]
            for r in range(count):
                line = planes[r * padded : r * padded + size]
                for x in range(size):
                    line_buffer[x] = np.floor(line[x] + np.float32(0.5)) * g + b
                target = np.int64(out.ctypes.data) + c * out.strides[0] + (y + r) * out.strides[1]
                stream_bytes(target, np.int64(line_buffer.ctypes.data), size * out.itemsize)
    line_buffer[0] = 0  # or numba would free it once its address is taken
    fence()
