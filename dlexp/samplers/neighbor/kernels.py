"""A hop in three passes, each of which can ask for memory long before it needs it.

Nothing here checks bounds: the dataset has checked every id.
"""

import numpy as np

from dlexp.index import Array
from dlexp.native import LINE, compiled, compiled_with, prefetch
from dlexp.seeding.hashing import GOLDEN, scramble

_AHEAD = 64


@compiled
def look_up(indptr: Array, targets: Array, fanout: int, spans: Array) -> int:
    """Write each target's first edge and degree to `spans`. Return how many edges are due."""
    base, last, total = np.int64(indptr.ctypes.data), len(targets) - 1, 0
    for i in range(len(targets)):
        prefetch(base + 8 * targets[min(i + _AHEAD, last)])
        node = np.uint64(targets[i])
        spans[i, 0] = indptr[node]
        spans[i, 1] = degree = indptr[node + np.uint64(1)] - indptr[node]
        total += min(degree, fanout)
    return total


@compiled_with(scramble)
def pick(
    spans: Array, first: int, fanout: int, stream: int, marks: Array, picks: Array, owners: Array
) -> None:
    """Floyd's algorithm, on positions of edges. `marks[-1]` counts its uses, so none clears it."""
    at, stamp = np.uint64(0), marks[-1]
    for i in range(len(spans)):
        start, degree = spans[i, 0], spans[i, 1]
        if degree <= fanout:
            for j in range(degree):
                picks[at], owners[at] = start + j, first + i
                at += np.uint64(1)
            continue
        stamp += 1
        key = scramble(stream ^ scramble(first + i))
        for j in range(fanout):
            top = degree - fanout + j
            drawn = (scramble(key + j * GOLDEN) * (top + 1)) >> 32
            drawn = top if marks[np.uint64(drawn)] == stamp else drawn
            marks[np.uint64(drawn)] = stamp
            picks[at], owners[at] = start + drawn, first + i
            at += np.uint64(1)
    marks[-1] = stamp


@compiled
def load(edges: Array, picks: Array, sources: Array) -> None:
    """Turn `picks` into edge ids, and write their sources."""
    base, size, last = np.int64(edges.ctypes.data), edges.strides[0], len(picks) - 1
    for j in range(len(picks)):
        prefetch(base + size * picks[min(j + _AHEAD, last)])
        at = np.uint64(picks[j])
        sources[j], picks[j] = edges[at, 0], edges[at, 1]


@compiled
def relabel(sources: Array, labels: Array, nodes: Array, count: int) -> int:
    """Turn ids into positions in `nodes`, adding the new ones. Return how many there are then."""
    base, last = np.int64(labels.ctypes.data), len(sources) - 1
    for j in range(len(sources)):
        prefetch(base + 4 * sources[min(j + _AHEAD, last)])
        node = sources[j]
        label = np.int64(labels[np.uint64(node)])
        new = label >> 63  # all ones or none: a branch here could not be predicted
        label += new & (count + 1)
        labels[np.uint64(node)] = sources[j] = label
        nodes[np.uint64(count)] = node
        count -= int(new)
    return count


@compiled
def label_seeds(seeds: Array, labels: Array) -> None:
    for i in range(len(seeds) - 1, -1, -1):  # an edge from a repeated seed names the first
        labels[seeds[i]] = i


@compiled
def forget(nodes: Array, labels: Array, n_id: Array) -> None:
    for i in range(len(n_id)):
        n_id[i] = nodes[i]
    if len(n_id) * LINE > labels.nbytes:  # they would touch most cache lines anyway
        labels[:] = -1
    else:
        for node in n_id:
            labels[np.uint64(node)] = -1
