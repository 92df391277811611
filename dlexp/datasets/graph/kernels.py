"""The CPU kernels that build a graph's CSR and gather its features.

No kernel checks bounds, because listing has already checked every id.
"""

import numpy as np

from dlexp.index import Array
from dlexp.native import LINE, compiled, copy_bytes, fence, prefetch, stream_bytes

_LINES_AHEAD = 64
_BUFFERED = 4096  # rows are collected in the L1 cache up to this many bytes, then written out


@compiled
def sort_edges(sources: Array, targets: Array, nodes: int, edges: Array) -> tuple[Array, Array]:
    """Counting-sort the edges by target. Return the CSR's `indptr`, and the out-degrees.

    `edges` receives a row for each edge, with its source and its original position.
    """
    indptr, out_degrees = np.zeros(nodes + 2, np.int64), np.zeros(nodes, np.int64)
    for e in range(len(sources)):
        indptr[targets[e] + 2] += 1
        out_degrees[sources[e]] += 1
    indptr = indptr.cumsum()
    for e in range(len(sources)):
        at = indptr[targets[e] + 1]
        indptr[targets[e] + 1] = at + 1
        edges[at, 0], edges[at, 1] = sources[e], e
    return indptr[:-1].copy(), out_degrees


@compiled
def locate(n_id: Array, table: Array, cache: Array, slots: Array) -> tuple[Array, int]:
    """Return the address of each node's feature row, and the number of cache hits.

    `slots` maps a node to its row in `cache`, or to -1. It is empty if there is no cache.
    """
    size, addresses, hits = table.shape[1], np.empty(len(n_id), np.int64), 0
    cold, hot = np.int64(table.ctypes.data), np.int64(cache.ctypes.data)
    for i in range(len(n_id)):
        slot = slots[n_id[i]] if len(slots) else -1
        addresses[i] = hot + slot * size if slot >= 0 else cold + n_id[i] * size
        hits += slot >= 0
    return addresses, hits


@compiled
def collect(addresses: Array, out: Array) -> None:
    """Copy one row from each address into `out`, with prefetching and non-temporal stores."""
    size, last = out.shape[1], len(addresses) - 1
    ahead = max(_LINES_AHEAD * LINE // size, 1)
    buffer = np.empty(_BUFFERED + size + LINE, np.uint8)
    line_buffer, target, held = np.int64(buffer.ctypes.data), np.int64(out.ctypes.data), 0
    for i in range(len(addresses)):
        coming = addresses[min(i + ahead, last)]
        for address in range(coming & -LINE, coming + size, LINE):
            prefetch(address)
        copy_bytes(line_buffer + held, addresses[i], size)
        held += size
        if held >= _BUFFERED:
            done = held - (target + held) % LINE
            stream_bytes(target, line_buffer, done)
            target, held = target + done, held - done
            copy_bytes(line_buffer, line_buffer + done, held)
    copy_bytes(target, line_buffer, held)
    buffer[0] = 0  # keep `buffer` alive, or numba would free it once its address is taken
    fence()
