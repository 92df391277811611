"""Write a picture out, and turn its grey levels into the values of a table on the way."""

from typing import Any

import numpy as np

from dlexp.index import Array
from dlexp.native import array_at, compiled, copy_bytes, fence, stream_bytes

_PIECE = 256  # values that are looked up before they are streamed out


@compiled
def _look_up(planes: Array, table: Array, address: int, streaming: bool) -> None:
    count, size = planes.shape[1], table.itemsize
    piece = np.empty(_PIECE, table.dtype)
    for c in range(len(planes)):
        values, target = table[c], address + c * count * size
        for at in range(0, count, _PIECE):
            levels = planes[c, at : at + _PIECE]
            for n in range(len(levels)):
                piece[n] = values[levels[n]]
            if streaming:
                stream_bytes(target + at * size, np.int64(piece.ctypes.data), len(levels) * size)
            else:
                copy_bytes(target + at * size, np.int64(piece.ctypes.data), len(levels) * size)
    piece[0] = 0  # or numba would free it once its address is taken
    fence()


@compiled
def store(planes: Array, address: int, table: int, size: int, streaming: Any) -> None:
    """Write the planes, C x N. `table` is the address of C x 256 values of `size` bytes, or 0."""
    shape = (len(planes), 256)
    if not table:
        copy_bytes(address, np.int64(planes.ctypes.data), planes.size)
    elif size == 4:
        _look_up(planes, array_at(table, shape, np.uint32), address, streaming)
    elif size == 2:
        _look_up(planes, array_at(table, shape, np.uint16), address, streaming)
    else:
        _look_up(planes, array_at(table, shape, np.uint64), address, streaming)
