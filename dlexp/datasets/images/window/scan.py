"""From a scan's bits to the window's pixels. Blocks outside the window are only stepped over."""

from typing import Any

import numpy as np

from dlexp.datasets.images.window import header as h
from dlexp.datasets.images.window.header import END_OF_BLOCK, PEEK, ZIGZAG
from dlexp.datasets.images.window.vectors import PIXELS, inverse_dct, to_rgb
from dlexp.index import Array
from dlexp.native import (
    compiled,
    compiled_with,
    copy_bytes,
    inlined,
    load_big_endian,
    shift_in_zeros,
)

_SPARE = 512  # a block is at most 216 bytes, and `to_rgb` overshoots by 45
_ONES = 0x0101010101010101


@compiled
def _unstuff(data: Array, at: int, out: Array) -> int:
    """Drop the zero after each 0xFF. Return the length, or -1 at any other marker than the end."""
    source, target, end, n = np.int64(data.ctypes.data), np.int64(out.ctypes.data), len(data) - 2, 0
    while at < end:
        if at + 8 <= end:
            word = load_big_endian(source + at)
            if not (~word - _ONES) & word & _ONES << 7:  # none is 0xFF
                copy_bytes(target + n, source + at, 8)
                at, n = at + 8, n + 8
                continue
        while at < end:
            out[n] = byte = data[at]
            at, n = at + 1, n + 1
            if byte == 0xFF:
                if data[at]:
                    return -1
                at += 1
                break
    out[n : n + _SPARE] = 0
    return n


@inlined
def _peek(tables: Array, row: int, bits: int) -> int:
    return int(np.int64(tables[np.uint64(row + shift_in_zeros(bits, 64 - PEEK))]))


@inlined
def _long_code(tables: Array, row: int, bits: int) -> int:
    """One that the table lacks ends its block, at a wrong turn."""
    for length in range(PEEK, 17):
        code = shift_in_zeros(bits, 64 - length)
        if code < tables[row + h.LIMITS + length]:
            symbol = (code + tables[row + h.FIRSTS + length]) & 255
            return int(np.int64(tables[row + h.SYMBOLS + 2 * symbol + (bits >> (63 - length) & 1)]))
    return 64 << 8


@inlined
def _value(bits: int, entry: int) -> Any:
    return np.int16(shift_in_zeros(bits, -entry & 63) + (entry >> 16))


@inlined
def _refill(bits: int, count: int, at: int) -> tuple[int, int, int]:
    """All 64 bits are then right: enough for two symbols, and a peek that need not wait."""
    return bits | shift_in_zeros(load_big_endian(at), count), count | 56, at + ((63 - count) >> 3)


@inlined
def _rest_of_block(
    tables: Array, row: int, bits: int, count: int, at: int, block: Array, wanted: bool
) -> tuple[int, int, int, int]:
    """The loop of nearly all the time. It also returns the turn at which the block ended."""
    turn = 0
    while True:
        entry = _peek(tables, row, bits)
        bits, count, at = _refill(bits, count, at)
        for second in range(2):
            if second:
                entry = _peek(tables, row, bits)
            if not entry:
                entry = _long_code(tables, row, bits)
            turn += entry >> 8 & 255
            if wanted:
                block[ZIGZAG[np.uint64(turn)]] = _value(bits, entry)
            bits, count = bits << (entry & 63), count - (entry & 63)
            if turn >= 63:
                return bits, count, at, turn


@compiled_with(h.parse, to_rgb)
def _blocks(
    stream: Array, frame: Array, quantisers: Array, tables: Array, units: Array, planes: Array
) -> bool:
    """Decode the units from `units[:2]` (x, y) up to `units[2:]` into the components' planes."""
    at = np.int64(stream.ctypes.data)
    end, stride, across, down = at + len(stream), planes.shape[2], frame[h.ACROSS], frame[h.DOWN]
    block, last = np.zeros(72, np.int16), np.zeros(3, np.int64)
    coefficients, luma = np.int64(block.ctypes.data), across * down
    scales, pixels = np.int64(quantisers.ctypes.data), np.int64(planes.ctypes.data)
    bits, count, at = _refill(0, 0, at)
    for y in range(units[3]):
        for x in range(-(-frame[h.WIDTH] // (8 * across))):
            wanted = y >= units[1] and units[0] <= x < units[2]
            for n in range(luma + frame[h.COMPONENTS] - 1):
                c = max(n - luma + 1, 0)
                row = frame[h.DC + c] * h.TABLE
                entry = _peek(tables, row, bits) or _long_code(tables, row, bits)
                last[c] += _value(bits, entry)
                bits, count = bits << (entry & 63), count - (entry & 63)
                row = frame[h.AC + c] * h.TABLE
                if wanted:
                    block[0] = last[c]
                    bits, count, at, turn = _rest_of_block(
                        tables, row, bits, count, at, block, True
                    )
                    left, top = (
                        (x, y) if c else (x * across + (n & across - 1), y * down + (n >> 1))
                    )
                    place = pixels + c * planes.strides[0] + 8 * (top * stride + left)
                    scale = scales + 128 * frame[h.QUANTISER + c]
                    if not inverse_dct(coefficients, scale, place, stride):
                        return False
                else:
                    bits, count, at, turn = _rest_of_block(
                        tables, row, bits, count, at, block, False
                    )
                bits, count, at = _refill(bits, count, at)
                if not entry & 63 or 63 < turn < END_OF_BLOCK or 8 * (at - end) > count:
                    return False
    block[64] = 0  # or numba would free it once its address is taken
    return True


@compiled
def _upsample(plane: Array, frame: Array, y: int, first: int, sums: Array, out: Array) -> None:
    """One row of a halved component from column `first` on: 3/4 of the nearer, 1/4 of the next."""
    count, halved = len(out) // 2, frame[h.DOWN] == 2
    other = min(max((y >> 1) + (1 if y & 1 else -1), 0), (frame[h.HEIGHT] - 1) >> 1)
    near, far = (plane[y >> 1], plane[other]) if halved else (plane[y], plane[y])
    before, after = max(first - 1, 0), min(first + count, (frame[h.WIDTH] - 1) >> 1)
    sums[0] = 3 * near[before] + far[before]
    inner, a, b = sums[1:], near[first:], far[first:]
    for i in range(count):
        inner[i] = 3 * a[i] + b[i]
    sums[count + 1] = 3 * near[after] + far[after]
    even, odd = (8, 7) if halved else (4, 8)
    for i in range(count):
        out[2 * i] = (3 * sums[i + 1] + sums[i] + even) >> 4
        out[2 * i + 1] = (3 * sums[i + 1] + sums[i + 2] + odd) >> 4


@compiled_with(h.parse, to_rgb)
def _colours(planes: Array, frame: Array, window: Array, pixels: Array) -> None:
    left, count = window[0] & -2, (window[2] - (window[0] & -2) + 1) & -2
    chroma, sums = np.full((2, count + PIXELS), 128, np.uint8), np.empty(count // 2 + 2, np.int16)
    for y in range(window[1], window[3]):
        luma = np.int64(planes.ctypes.data) + y * planes.shape[2] + left
        blue, red = luma + planes.strides[0], luma + 2 * planes.strides[0]
        if frame[h.COMPONENTS] == 1 or frame[h.ACROSS] == 2:
            for c in range(1, frame[h.COMPONENTS]):
                _upsample(planes[c], frame, y, left // 2, sums, chroma[c - 1, :count])
            blue = np.int64(chroma.ctypes.data)
            red = blue + chroma.shape[1]
        target = np.int64(pixels.ctypes.data) + 3 * (y * frame[h.WIDTH] + left)
        for x in range(0, count, PIXELS):
            to_rgb(luma + x, blue + x, red + x, target + 3 * x)
    chroma[0, 0] = 0  # or numba would free it once its address is taken


@compiled_with(h.parse, to_rgb)
def decode(
    data: Array, frame: Array, quantisers: Array, huffman: Array, window: Array, scratch: Array
) -> bool:
    """Leave the picture, H x W x 3, at the start of `scratch`. Only the window of it is right.

    `window` is left, top, right and bottom, all inside the picture.
    """
    width, height = frame[h.WIDTH], frame[h.HEIGHT]
    shape = (3, (height + 15) & -16, (width + 15) & -16)
    start = (3 * width * height + _SPARE) & -64
    stop = start + 3 * shape[1] * shape[2]
    if stop + len(data) + _SPARE > len(scratch):
        return False
    planes, length = (
        scratch[start:stop].reshape(shape),
        _unstuff(data, frame[h.SCAN], scratch[stop:]),
    )
    units = np.empty(4, np.int64)
    for axis in range(2):
        size, margin = 8 * frame[h.ACROSS + axis], 2 * (frame[h.ACROSS + axis] - 1)
        units[axis] = max(window[axis] - margin, 0) // size
        units[axis + 2] = -(-min(window[axis + 2] + margin, frame[axis]) // size)
    stream = scratch[stop : stop + length]
    if length < 0 or not _blocks(stream, frame, quantisers, huffman.ravel(), units, planes):
        return False
    _colours(planes, frame, window, scratch)
    return True
