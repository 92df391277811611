"""Decode a JPEG with libjpeg-turbo, and only as far down as the crop reaches."""

import numpy as np
import simplejpeg

from dlexp.contracts import Bytes
from dlexp.index import Array

_BASELINE_FRAME, _RESTART_INTERVAL, _SCAN = 0xC0, 0xDD, 0xDA
_END = b"\xff\xd9"
_BLOCK_ROWS = 16
_CHROMA_REACH = 2  # rows below a pixel that upsampling its colour looks at
_ROWS_LEFT_OVER = "extraneous bytes before marker 0xd9"


def decode_top(data: Bytes, height: int, width: int, rows: int, buffer: Array) -> Array:
    """At least the first `rows` rows, in `buffer`. Anything amiss raises ValueError.

    simplejpeg cannot crop, so it gets a copy whose header gives a smaller height. It decodes that
    many rows, and then objects to the bytes left over. libjpeg reports only its first objection,
    so getting this one shows that the rows were sound.
    """
    rows = -(-(rows + _CHROMA_REACH) // _BLOCK_ROWS) * _BLOCK_ROWS
    # Without its end marker a file may be truncated, which only a full decode can tell.
    at = _height_field(data) if rows < height and data[-2:] == _END else None
    if at is None:
        rows = height
    else:
        data = b"".join((data[:at], rows.to_bytes(2), memoryview(data)[at + 2 :]))
    try:
        simplejpeg.decode_jpeg(data, buffer=buffer)
    except ValueError as error:
        if at is None or _ROWS_LEFT_OVER not in str(error):
            raise
    return np.ndarray((rows, width, 3), np.uint8, buffer)


def _height_field(data: Bytes) -> int | None:
    """Where the height is stored, if the picture comes top to bottom in one unbroken scan."""
    at, found = 2, None
    while at + 10 < len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _BASELINE_FRAME:
            found = at + 5
        elif marker == _RESTART_INTERVAL:
            return None
        elif marker == _SCAN:  # it must hold all the frame's components
            return found if found and data[at + 4] == data[found + 4] else None
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None
