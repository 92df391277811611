"""Write a finished picture to its output, and look its levels up in a table on the way."""

import numpy as np

from dlexp.index import Array
from dlexp.native import array_at, compiled, copy_bytes, fence, stream_bytes

_PIECE = 256  # how many values are looked up before they are written out together


@compiled
def _look_up(planes: Array, table: Array, address: int) -> None:
    """Write the table's values with non-temporal stores, since a batch is not read again soon."""
    count, size = planes.shape[1], table.itemsize
    piece = np.empty(_PIECE, table.dtype)
    for c in range(len(planes)):
        values, target = table[c], address + c * count * size
        for at in range(0, count, _PIECE):
            levels = planes[c, at : at + _PIECE]
            for n in range(len(levels)):
                piece[n] = values[levels[n]]
            stream_bytes(target + at * size, np.int64(piece.ctypes.data), len(levels) * size)
    piece[0] = 0  # this last use stops numba from freeing the array while its address is in use
    fence()


@compiled
def store(planes: Array, address: int, size: int, table: int) -> None:
    """Write planes of C x N levels to an address.

    `table` is the address of C x 256 values of `size` bytes, or 0 to write the levels themselves.
    """
    shape = (len(planes), 256)
    if not table:
        copy_bytes(address, np.int64(planes.ctypes.data), planes.size)
    elif size == 4:
        _look_up(planes, array_at(table, shape, np.uint32), address)
    elif size == 2:
        _look_up(planes, array_at(table, shape, np.uint16), address)
    else:
        _look_up(planes, array_at(table, shape, np.uint64), address)
