"""Read a JPEG's tables, if it is baseline, grey or YCbCr, and one scan without restart markers."""

import numpy as np

from dlexp.datasets.images.window.vectors import place
from dlexp.index import Array
from dlexp.native import compiled, compiled_with

PEEK = 11
"""Codes shorter than this take one look-up, which also sees the sign of their value."""
END_OF_BLOCK = 128
_EXIF_START = 1024  # bytes, which hold its first directory
# A table has an entry for each prefix, two for each symbol, and two for each code length.
SYMBOLS, LIMITS, FIRSTS, TABLE = (2**PEEK + n for n in (0, 512, 529, 546))
# The fields of a frame. Each of the last three has one for each component.
WIDTH, HEIGHT, COMPONENTS, ACROSS, DOWN, SCAN, QUANTISER, DC, AC = 0, 1, 2, 3, 4, 5, 6, 9, 12
ZIGZAG = np.full(256, 64, np.uint8)
"""From a coefficient's turn to its place. Past the end, a spare place."""
_TURNS = sorted(range(64), key=lambda n: (s := n // 8 + n % 8, n if s % 2 else -n))
ZIGZAG[:64] = [place(*divmod(n, 8)) for n in _TURNS]


@compiled
def _huffman(counts: Array, symbols: Array, is_ac: bool, table: Array) -> bool:
    """An entry has a byte for the bits of code and value, a byte for the turns to go on, and
    16 bits that make the value when added to those bits. There is one for each sign."""
    table[:] = 0
    code = n = 0
    for length in range(1, 17):
        table[FIRSTS + length] = n - code
        for _ in range(counts[length - 1]):
            run, size = divmod(np.int64(symbols[n]), 16)
            if size > 11 - is_ac or (run and not is_ac) or code + 1 >= 1 << length:
                return False
            turns = run + 1 if size or run == 15 else END_OF_BLOCK
            for positive in range(2):
                offset = (0 if positive else 1 - (1 << size)) - (code << size)
                entry, prefix = (length + size) | turns << 8 | offset << 16, 2 * code + positive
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
    """A bit for each table that the segment defines, or -1."""
    at, defined = np.int64(0), 0
    while at < len(body):
        kind, number = body[at] >> 4, body[at] & 15
        if marker == 0xDB:
            if kind or number > 3 or at + 65 > len(body):
                return -1
            for turn in range(64):
                quantisers[number, ZIGZAG[turn]] = body[at + 1 + turn]
            at, defined = at + 65, defined | 16 << number
        else:
            counts = body[at + 1 : at + 17]
            end = at + 17 + np.int64(counts.sum())
            if kind > 1 or number > 1 or end > len(body) or end > at + 17 + 256:
                return -1
            if not _huffman(counts, body[at + 17 : end], kind == 1, huffman[2 * kind + number]):
                return -1
            at, defined = end, defined | 1 << (2 * kind + number)
    return defined


@compiled
def _frame(body: Array, frame: Array) -> bool:
    if len(body) not in (9, 15) or len(body) != 6 + 3 * body[5] or body[0] != 8 or frame[WIDTH]:
        return False
    frame[HEIGHT], frame[WIDTH] = 256 * body[1] + body[2], 256 * body[3] + body[4]
    frame[COMPONENTS], frame[ACROSS], frame[DOWN] = body[5], body[7] >> 4, body[7] & 15
    for c in range(body[5]):
        name, sampling, frame[QUANTISER + c] = body[6 + 3 * c], body[7 + 3 * c], body[8 + 3 * c]
        halved = not c and body[5] == 3 and (sampling == 0x21 or sampling == 0x22)
        if name != c + 1 or frame[QUANTISER + c] > 3 or not (sampling == 0x11 or halved):
            return False
    return bool(min(frame[WIDTH], frame[HEIGHT]) >= 16)


@compiled
def _scan(body: Array, frame: Array, defined: int) -> bool:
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
    """Whether an application segment is damaged in one of the ways that make Pillow give up."""
    if marker == 0xE0 or marker == 0xE2:  # JFIF's version, or the count of an ICC profile's parts
        return len(body) < 14
    if marker == 0xED and len(body) >= 6:  # Photoshop's, cut just after "8BIM" and a code
        return bool(body[-6] == 0x38 and body[-5] == 0x42 and body[-4] == 0x49)
    if marker == 0xE1:  # Exif's XResolution (tag 0x011A) as bytes or text, in either byte order
        for at in range(min(len(body) - 3, _EXIF_START)):
            if body[at] == 0x1A and body[at + 1] == 1 and body[at + 3] == 0 and body[at + 2] != 5:
                return True
            if body[at] == 1 and body[at + 1] == 0x1A and body[at + 2] == 0 and body[at + 3] != 5:
                return True
    return False


@compiled_with(place)
def parse(data: Array, frame: Array, quantisers: Array, huffman: Array) -> bool:
    frame[:] = 0
    if len(data) < 4 or data[0] != 0xFF or data[1] != 0xD8 or data[-2] != 0xFF or data[-1] != 0xD9:
        return False
    at, defined = np.int64(2), 0
    while at + 4 <= len(data) and data[at] == 0xFF and defined >= 0:
        marker, end = data[at + 1], at + 2 + 256 * np.int64(data[at + 2]) + np.int64(data[at + 3])
        if not at + 4 <= end <= len(data) - 2:
            return False
        body, at = data[at + 4 : end], end
        if marker == 0xDA:
            frame[SCAN] = end
            return bool(_scan(body, frame, defined))
        if marker == 0xDB or marker == 0xC4:
            defined |= _tables(marker, body, quantisers, huffman)
        elif marker == 0xC0:
            if not _frame(body, frame):
                return False
        elif marker == 0xEE:  # Adobe's, which may say that the components are RGB
            if len(body) < 12 or (body[11] != 1):
                return False
        elif not (0xE0 <= marker <= 0xEF or marker == 0xFE) or _pillow_may_refuse(marker, body):
            return False
    return False
