"""Decode the entropy-coded data (T.81 F.2.2) into the pixels of a window.

The bit reader consists of three values that are passed from function to function, so that they stay
in registers. `bits` has the next bits of the stream at its top, `count` says how many of them are
accounted for, and `at` is the address from which to refill.
"""

from typing import Any

import numpy as np

from dlexp.imaging.decode.jpeg import header as h
from dlexp.imaging.decode.jpeg import vectors
from dlexp.imaging.decode.jpeg.header import END_OF_BLOCK, PEEK, ZIGZAG
from dlexp.imaging.decode.jpeg.vectors import PIXELS, inverse_dct, to_rgb
from dlexp.index import Array
from dlexp.native import (
    compiled,
    compiled_with,
    copy_bytes,
    inlined,
    load_big_endian,
    shift_in_zeros,
)
from dlexp.native.lanes import Lanes

_SPARE = 512  # bytes of slack after the data, enough for a block, which takes at most 216
_RST0, _EOI = 0xD0, 0xD9
_ONES = 0x0101010101010101


@compiled
def _unstuff(data: Array, at: int, out: Array, starts: Array) -> bool:
    """Copy the data from `at` to EOI, without markers and the zero that follows 0xFF (B.1.1.5).

    `starts` receives the offset in `out` of each restart interval, and then the offset of the end.
    Return False if the markers are not the expected restart markers followed by EOI. `out` must be
    `_SPARE` bytes longer than the data.
    """
    source, target, end = np.int64(data.ctypes.data), np.int64(out.ctypes.data), len(data) - 1
    starts[0] = n = intervals = 0
    while at < end:
        if at + 8 <= end:
            word = load_big_endian(source + at)
            if not (~word - _ONES) & word & _ONES << 7:  # none of the eight bytes is 0xFF
                copy_bytes(target + n, source + at, 8)
                at, n = at + 8, n + 8
                continue
        while at < end and data[at] != 0xFF:
            out[n] = data[at]
            at, n = at + 1, n + 1
        if at == end:
            break
        marker, at = data[at + 1], at + 2
        if not marker:
            out[n] = 0xFF
            n += 1
            continue
        intervals += 1
        starts[intervals] = n
        if intervals == len(starts) - 1:
            out[n : n + _SPARE] = 0
            return bool(marker == _EOI)
        if marker != _RST0 + (intervals - 1) % 8:
            break
    return False


@inlined
def _peek(tables: Array, row: int, bits: int) -> int:
    """Look the next bits up in a Huffman table. The entry is 0 for a long or invalid code."""
    return int(np.int64(tables[np.uint64(row + shift_in_zeros(bits, 64 - PEEK))]))


@inlined
def _long_code(tables: Array, row: int, bits: int) -> int:
    """Return the table entry of a code of 11 to 16 bits (F.2.2.3).

    For an invalid code, the entry moves the zig-zag index past 63, which the caller rejects.
    """
    for length in range(PEEK, 17):
        code = shift_in_zeros(bits, 64 - length)
        if code < tables[row + h.LIMITS + length]:
            symbol = (code + tables[row + h.FIRSTS + length]) & 255
            return int(np.int64(tables[row + h.SYMBOLS + 2 * symbol + (bits >> (63 - length) & 1)]))
    return 64 << 8


@inlined
def _extend(bits: int, entry: int) -> Any:
    """Return the signed value of the symbol at the top of `bits`: RECEIVE and EXTEND (F.2.2.1)."""
    return np.int16(shift_in_zeros(bits, -entry & 63) + (entry >> 16))


@inlined
def _refill(bits: int, count: int, at: int) -> tuple[int, int, int]:
    """Refill the bit reader. All 64 bits are then valid, enough for two symbols and a peek."""
    return bits | shift_in_zeros(load_big_endian(at), count), count | 56, at + ((63 - count) >> 3)


@inlined
def _ac_coefficients(
    tables: Array, row: int, bits: int, count: int, at: int, block: Array, wanted: bool
) -> tuple[int, int, int, int]:
    """Decode the AC coefficients of a block (F.2.2.2), and store them in `block` if it is `wanted`.

    Return the bit reader and the last zig-zag index. The decoder spends nearly all its time here.
    """
    k = 0
    while True:
        entry = _peek(tables, row, bits)
        bits, count, at = _refill(bits, count, at)
        for second in range(2):
            if second:
                entry = _peek(tables, row, bits)
            if not entry:
                entry = _long_code(tables, row, bits)
            k += entry >> 8 & 255
            if wanted:
                block[ZIGZAG[np.uint64(k)]] = _extend(bits, entry)
            bits, count = bits << (entry & 63), count - (entry & 63)
            if k >= 63:
                return bits, count, at, k


@inlined
def _last_wanted(stop: int, across: int, mcus: Array) -> int:
    """Return the number of the last MCU before `stop` that is in the window, or -1."""
    y, x = divmod(stop - 1, across)
    if y >= mcus[3]:
        y, x = mcus[3] - 1, across
    elif x < mcus[0]:
        y, x = y - 1, across
    return int(y * across + min(x, mcus[2] - 1)) if y >= mcus[1] else -1


@compiled_with(h, vectors, Lanes)
def _decode_mcus(
    stream: Array,
    numbers: tuple[int, int],
    frame: Array,
    quantisers: Array,
    tables: Array,
    mcus: Array,
    planes: Array,
    block: Array,
) -> bool:
    """Decode the MCUs of one restart interval, from number `numbers[0]` up to `numbers[1]`.

    `mcus` is the window in MCUs, as left, top, right and bottom. The MCUs inside it are written to
    the planes of their components. The others are only parsed, to keep the DC predictors right.
    Return False if the data is damaged.
    """
    at = np.int64(stream.ctypes.data)
    end, stride = at + len(stream), planes.shape[2]
    h_factor, v_factor = frame[h.H_FACTOR], frame[h.V_FACTOR]
    across, predictors = -(-frame[h.WIDTH] // (8 * h_factor)), block[68:].view(np.int64)
    coefficients, luma = np.int64(block.ctypes.data), h_factor * v_factor
    scales, pixels = np.int64(quantisers.ctypes.data), np.int64(planes.ctypes.data)
    predictors[:] = 0
    bits, count, at = _refill(0, 0, at)
    y, x = divmod(numbers[0], across)
    for _ in range(numbers[1] - numbers[0]):
        wanted = y >= mcus[1] and mcus[0] <= x < mcus[2]
        for n in range(luma + frame[h.COMPONENTS] - 1):
            c = max(n - luma + 1, 0)
            row = frame[h.DC + c] * h.TABLE
            entry = _peek(tables, row, bits) or _long_code(tables, row, bits)
            predictors[c] += _extend(bits, entry)
            bits, count = bits << (entry & 63), count - (entry & 63)
            row = frame[h.AC + c] * h.TABLE
            if wanted:
                block[0] = predictors[c]
                bits, count, at, k = _ac_coefficients(tables, row, bits, count, at, block, True)
                left, top = x, y
                if c == 0:  # an MCU has H x V luma blocks, row by row (A.2.3)
                    left, top = x * h_factor + (n & (h_factor - 1)), y * v_factor + (n >> 1)
                place = pixels + c * planes.strides[0] + 8 * (top * stride + left)
                scale = scales + 128 * frame[h.QUANTISER + c]
                if not inverse_dct(coefficients, scale, place, stride):
                    return False
            else:
                bits, count, at, k = _ac_coefficients(tables, row, bits, count, at, block, False)
            bits, count, at = _refill(bits, count, at)
            # Reject an invalid DC code, a run past the end of the block, and reads past the data.
            if not entry & 63 or 63 < k < END_OF_BLOCK or 8 * (at - end) > count:
                return False
        x += 1
        if x == across:
            y, x = y + 1, 0
    return True


@compiled
def _upsample(plane: Array, frame: Array, y: int, first: int, sums: Array, out: Array) -> None:
    """Upsample one row of a chroma plane from column `first` on, with libjpeg's triangle filter.

    Along each subsampled axis, a value is 3/4 of the nearest stored value and 1/4 of the next
    nearest.
    """
    count, subsampled = len(out) // 2, frame[h.V_FACTOR] == 2
    other = min(max((y >> 1) + (1 if y & 1 else -1), 0), (frame[h.HEIGHT] - 1) >> 1)
    near, far = (plane[y >> 1], plane[other]) if subsampled else (plane[y], plane[y])
    before, after = max(first - 1, 0), min(first + count, (frame[h.WIDTH] - 1) >> 1)
    sums[0] = 3 * near[before] + far[before]
    inner, a, b = sums[1:], near[first:], far[first:]
    for i in range(count):
        inner[i] = 3 * a[i] + b[i]
    sums[count + 1] = 3 * near[after] + far[after]
    even, odd = (8, 7) if subsampled else (4, 8)
    for i in range(count):
        out[2 * i] = (3 * sums[i + 1] + sums[i] + even) >> 4
        out[2 * i + 1] = (3 * sums[i + 1] + sums[i + 2] + odd) >> 4


@compiled_with(h, vectors, Lanes)
def _colours(planes: Array, frame: Array, window: Array, picture: Array) -> None:
    """Convert the window from the YCbCr planes into the picture's RGB planes (JFIF, section 7)."""
    left = min(window[0], frame[h.WIDTH] - PIXELS) & -2
    count = max(window[2] - left, PIXELS)
    pairs = (count + 1) // 2
    chroma, sums = np.full((2, 2 * pairs), 128, np.uint8), np.empty(pairs + 2, np.int16)
    for y in range(window[1], window[3]):
        luma = np.int64(planes.ctypes.data) + y * planes.shape[2] + left
        blue, red = luma + planes.strides[0], luma + 2 * planes.strides[0]
        if frame[h.COMPONENTS] == 1 or frame[h.H_FACTOR] == 2:
            for c in range(1, frame[h.COMPONENTS]):
                _upsample(planes[c], frame, y, left // 2, sums, chroma[c - 1])
            blue = np.int64(chroma.ctypes.data)
            red = blue + chroma.shape[1]
        target = np.int64(picture.ctypes.data) + y * frame[h.WIDTH] + left
        for start in range(0, count, PIXELS):
            x = min(start, count - PIXELS)
            to_rgb(luma + x, blue + x, red + x, target + x, picture.strides[0])
    chroma[0, 0] = 0  # this last use stops numba from freeing the array too early


@compiled_with(h, vectors, Lanes)
def decode(
    data: Array, frame: Array, quantisers: Array, huffman: Array, window: Array, scratch: Array
) -> bool:
    """Decode a file that `header.parse` accepted. Return False to decline it after all.

    The picture is left at the start of `scratch` as 3 x H x W. Only the pixels inside `window` are
    valid. The window is left, top, right and bottom, and must lie inside the picture.
    """
    width, height = frame[h.WIDTH], frame[h.HEIGHT]
    shape = (3, (height + 15) & -16, (width + 15) & -16)
    start = (3 * width * height + 63) & -64
    stop = start + 3 * shape[1] * shape[2]
    if stop + len(data) + _SPARE > len(scratch):
        return False
    planes, stream = scratch[start:stop].reshape(shape), scratch[stop:]
    mcus = np.empty(4, np.int64)
    for axis in range(2):
        size, margin = 8 * frame[h.H_FACTOR + axis], 2 * (frame[h.H_FACTOR + axis] - 1)
        mcus[axis] = max(window[axis] - margin, 0) // size
        mcus[axis + 2] = -(-min(window[axis + 2] + margin, frame[axis]) // size)
    across = -(-width // (8 * frame[h.H_FACTOR]))
    total = across * -(-height // (8 * frame[h.V_FACTOR]))
    span = frame[h.RESTART] or total
    starts = np.empty(-(-total // span) + 1, np.int64)
    if not _unstuff(data, frame[h.SCAN], stream, starts):
        return False
    block = np.zeros(80, np.int16)  # holds 64 coefficients, the spare place and the DC predictors
    tables = huffman.ravel()
    for n in range(len(starts) - 1):
        numbers = n * span, _last_wanted((n + 1) * span, across, mcus) + 1
        if numbers[0] < numbers[1]:
            coded = stream[starts[n] : starts[n + 1]]
            if not _decode_mcus(coded, numbers, frame, quantisers, tables, mcus, planes, block):
                return False
    _colours(planes, frame, window, scratch[: 3 * width * height].reshape((3, height, width)))
    return True
