"""Parse the marker segments that come before the scan (T.81 B.2).

The parser accepts baseline frames of one or three components in one interleaved scan, with luma
sampling factors of 1x1, 2x1 or 2x2.
"""

import numpy as np

from dlexp.imaging.decode.jpeg.vectors import place
from dlexp.index import Array
from dlexp.native import compiled, compiled_with

PEEK = 11
"""One table lookup reads this many bits: a code of up to 10 bits, and its first magnitude bit."""
END_OF_BLOCK = 128
"""The EOB symbol adds this to the zig-zag index, which no valid run of zeros can reach."""
_EXIF_START = 1024  # this many bytes of an Exif segment are searched for its first directory
# A Huffman table begins with one entry for each prefix of PEEK bits. Longer codes are decoded as in
# F.2.2.3, from three more parts. SYMBOLS is the offset of two entries for each symbol, LIMITS that
# of MAXCODE + 1 for each length, and FIRSTS that of VALPTR - MINCODE. TABLE is the total size.
SYMBOLS, LIMITS, FIRSTS, TABLE = (2**PEEK + n for n in (0, 512, 529, 546))
# The array `frame` begins with X, Y, Nf, the luma's H and V, and the offset of the coded data.
WIDTH, HEIGHT, COMPONENTS, H_FACTOR, V_FACTOR, SCAN = range(6)
# Three lists by component follow: Tq, and the rows of `huffman` that Td and Ta select.
QUANTISER, DC, AC = 6, 9, 12
RESTART = 15
"""The last field of `frame` is Ri, the number of MCUs in a restart interval, or 0 for none."""
_DRI = 0xDD
_SOF0, _DHT, _SOS, _DQT, _APP0, _APP14, _APP15, _COM = (
    0xC0,
    0xC4,
    0xDA,
    0xDB,
    0xE0,
    0xEE,
    0xEF,
    0xFE,
)


def _zigzag_key(position: int) -> tuple[int, int]:
    """Sort positions as Figure A.6 does: by diagonal, down the odd ones and up the even ones."""
    diagonal = position // 8 + position % 8
    return diagonal, position if diagonal % 2 else -position


ZIGZAG = np.full(256, 64, np.uint8)
"""This table maps a zig-zag index to the coefficient's `place` in a block. An index past 63 maps to
a spare place, so that a damaged file cannot make the decoder write outside the block."""
ZIGZAG[:64] = [place(*divmod(n, 8)) for n in sorted(range(64), key=_zigzag_key)]


@compiled
def tables() -> tuple[Array, Array, Array]:
    """Allocate the arrays that `parse` fills: `frame`, `quantisers` and `huffman`."""
    frame = np.empty(RESTART + 1, np.int64)
    return frame, np.empty((4, 64), np.int16), np.empty((4, TABLE), np.int32)


@compiled
def _build_huffman(counts: Array, symbols: Array, is_ac: bool, table: Array) -> bool:
    """Fill a Huffman table from BITS and HUFFVAL (Annex C). Return False if they are not valid.

    Bits 0-7 of an entry hold the length of the code plus that of its magnitude. Bits 8-15 hold the
    run plus 1, or `END_OF_BLOCK`. Bits 16-31 hold an offset. Adding it to the code and magnitude,
    read as one number, performs EXTEND (F.2.2.1). The offset depends on the first magnitude bit, so
    each symbol has two entries.
    """
    table[:] = 0
    code = n = 0
    for length in range(1, 17):
        table[FIRSTS + length] = n - code
        for _ in range(counts[length - 1]):
            run, size = divmod(np.int64(symbols[n]), 16)
            all_ones = code + 1 >= 1 << length  # T.81 reserves the code that is all ones
            if size > (10 if is_ac else 11) or (run and not is_ac) or all_ones:
                return False
            advance = run + 1 if size or run == 15 else END_OF_BLOCK
            for positive in range(2):
                offset = (0 if positive else 1 - (1 << size)) - (code << size)
                entry, prefix = (length + size) | advance << 8 | offset << 16, 2 * code + positive
                table[SYMBOLS + 2 * n + positive] = entry
                if length < PEEK:
                    free = PEEK - length - 1
                    table[prefix << free : (prefix + 1) << free] = entry
            code, n = code + 1, n + 1
        table[LIMITS + length] = code
        code *= 2
    return True


@compiled_with(place)
def _tables(marker: int, body: Array, quantisers: Array, huffman: Array) -> int:
    """Read a DQT (B.2.4.1) or DHT (B.2.4.2) segment. Return -1 if it is not valid.

    Otherwise return a bit for each table that it defines: 0-3 for the rows of `huffman`, which are
    DC 0, DC 1, AC 0 and AC 1, and 4-7 for the quantisation tables.
    """
    at, defined = np.int64(0), 0
    while at < len(body):
        kind, number = body[at] >> 4, body[at] & 15
        if marker == _DQT:
            if kind or number > 3 or at + 65 > len(body):
                return -1
            for k in range(64):
                quantisers[number, ZIGZAG[k]] = body[at + 1 + k]
            at, defined = at + 65, defined | 16 << number
        else:
            counts = body[at + 1 : at + 17]
            end = at + 17 + np.int64(counts.sum())
            if kind > 1 or number > 1 or end > len(body) or end > at + 17 + 256:
                return -1
            if not _build_huffman(
                counts, body[at + 17 : end], kind == 1, huffman[2 * kind + number]
            ):
                return -1
            at, defined = end, defined | 1 << (2 * kind + number)
    return defined


@compiled
def _frame_header(body: Array, frame: Array) -> bool:
    """Read the frame header (B.2.2) into `frame`, and return whether this decoder supports it."""
    if len(body) not in (9, 15) or len(body) != 6 + 3 * body[5] or body[0] != 8 or frame[WIDTH]:
        return False
    frame[HEIGHT], frame[WIDTH] = 256 * body[1] + body[2], 256 * body[3] + body[4]
    frame[COMPONENTS], frame[H_FACTOR], frame[V_FACTOR] = body[5], body[7] >> 4, body[7] & 15
    for c in range(body[5]):
        name, sampling, frame[QUANTISER + c] = body[6 + 3 * c], body[7 + 3 * c], body[8 + 3 * c]
        subsampled = not c and body[5] == 3 and (sampling == 0x21 or sampling == 0x22)
        if name != c + 1 or frame[QUANTISER + c] > 3 or not (sampling == 0x11 or subsampled):
            return False
    return bool(min(frame[WIDTH], frame[HEIGHT]) >= 16)


@compiled
def _scan_header(body: Array, frame: Array, defined: int) -> bool:
    """Read the scan header (B.2.3), and return whether this decoder supports it."""
    count = frame[COMPONENTS]
    if not count or len(body) != 4 + 2 * count or body[0] != count:
        return False
    for c in range(count):
        dc, ac = body[2 + 2 * c] >> 4, body[2 + 2 * c] & 15
        if body[1 + 2 * c] != c + 1 or dc > 1 or ac > 1:
            return False
        frame[DC + c], frame[AC + c] = dc, 2 + ac
        if (1 << dc | 4 << ac | 16 << frame[QUANTISER + c]) & ~defined:
            return False
    return bool(body[-3] == 0 and body[-2] == 63 and body[-1] == 0)


@compiled
def _pillow_may_refuse(marker: int, body: Array) -> bool:
    """Tell whether an application segment is damaged in a way that makes Pillow refuse the file."""
    if marker == 0xE0 or marker == 0xE2:  # a JFIF or ICC segment is too short for its header
        return len(body) < 14
    if marker == 0xED and len(body) >= 6:  # a Photoshop segment ends just after "8BIM" and a code
        return bool(body[-6] == 0x38 and body[-5] == 0x42 and body[-4] == 0x49)
    if marker == 0xE1:  # Exif's XResolution (tag 0x011A) is not a rational, in either byte order
        for at in range(min(len(body) - 3, _EXIF_START)):
            if body[at] == 0x1A and body[at + 1] == 1 and body[at + 3] == 0 and body[at + 2] != 5:
                return True
            if body[at] == 1 and body[at + 1] == 0x1A and body[at + 2] == 0 and body[at + 3] != 5:
                return True
    return False


@compiled
def _has_end(data: Array, scan: int) -> bool:
    """Tell whether an EOI marker follows the scan. Cameras may append previews after it."""
    at = len(data) - 2
    while at >= scan and not (data[at] == 0xFF and data[at + 1] == 0xD9):
        at -= 1
    return at >= scan


@compiled_with(place)
def parse(data: Array, frame: Array, quantisers: Array, huffman: Array) -> bool:
    """Fill `frame` and the tables from a whole file. Return False to decline the file."""
    frame[:] = 0
    if len(data) < 4 or data[0] != 0xFF or data[1] != 0xD8:
        return False
    at, defined = np.int64(2), 0
    while at + 4 <= len(data) and data[at] == 0xFF and defined >= 0:
        marker, end = data[at + 1], at + 2 + 256 * np.int64(data[at + 2]) + np.int64(data[at + 3])
        if not at + 4 <= end <= len(data) - 2:
            return False
        body, at = data[at + 4 : end], end
        if marker == _SOS:
            frame[SCAN] = end
            return bool(_scan_header(body, frame, defined) and _has_end(data, end))
        if marker in (_DQT, _DHT):
            defined |= _tables(marker, body, quantisers, huffman)
        elif marker == _SOF0:
            if not _frame_header(body, frame):
                return False
        elif marker == _DRI and len(body) == 2:  # the restart interval (B.2.4.4)
            frame[RESTART] = 256 * body[0] + body[1]
        elif marker == _APP14:  # Adobe's segment may say that the components are RGB
            if len(body) < 12 or (body[11] != 1):
                return False
        elif not (_APP0 <= marker <= _APP15 or marker == _COM) or _pillow_may_refuse(marker, body):
            return False
    return False
