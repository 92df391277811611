"""The CPU kernels of neighbour sampling.

A hop is split into passes (`look_up`, `pick`, `load`, `relabel`), so that those that access memory
at random can prefetch it well ahead. No kernel checks bounds, because the dataset has already
checked every id.
"""

import numpy as np

from dlexp.index import Array
from dlexp.native import LINE, compiled, compiled_with, prefetch
from dlexp.seeding.hashing import GOLDEN, scramble

_AHEAD = 64


@compiled
def look_up(indptr: Array, targets: Array, fanout: int, spans: Array) -> int:
    """Write each target node's first edge and degree to `spans`. Return the edges to draw."""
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
    """Choose up to `fanout` edges of each target node, by Floyd's sampling algorithm.

    `picks` receives each edge's position in the CSR, and `owners` its target's position. `marks`
    flags chosen edges with a stamp that grows for each node, so it never needs clearing. The latest
    stamp is kept in `marks[-1]`.
    """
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
    """Replace the CSR positions in `picks` with edge ids, and write the edges' `sources`."""
    base, size, last = np.int64(edges.ctypes.data), edges.strides[0], len(picks) - 1
    for j in range(len(picks)):
        prefetch(base + size * picks[min(j + _AHEAD, last)])
        at = np.uint64(picks[j])
        sources[j], picks[j] = edges[at, 0], edges[at, 1]


@compiled
def relabel(sources: Array, labels: Array, nodes: Array, count: int) -> int:
    """Replace the node ids in `sources` with positions in `nodes`, appending unseen nodes.

    `count` is the number of nodes so far. Return the new number.
    """
    base, last = np.int64(labels.ctypes.data), len(sources) - 1
    for j in range(len(sources)):
        prefetch(base + 4 * sources[min(j + _AHEAD, last)])
        node = sources[j]
        label = np.int64(labels[np.uint64(node)])
        new = label >> 63  # -1 for a new node, else 0; a branch here would be mispredicted
        label += new & (count + 1)
        labels[np.uint64(node)] = sources[j] = label
        nodes[np.uint64(count)] = node
        count -= int(new)
    return count


@compiled
def label_seeds(seeds: Array, labels: Array) -> None:
    """Set each seed's label to its position in the batch."""
    for i in range(len(seeds) - 1, -1, -1):  # backwards, so a repeated seed gets its first position
        labels[seeds[i]] = i


@compiled
def forget(nodes: Array, labels: Array, n_id: Array) -> None:
    """Copy the batch's nodes to `n_id`, and reset their labels to -1 for the next batch."""
    for i in range(len(n_id)):
        n_id[i] = nodes[i]
    if len(n_id) * LINE > labels.nbytes:  # resetting one by one would touch most cache lines anyway
        labels[:] = -1
    else:
        for node in n_id:
            labels[np.uint64(node)] = -1
