"""Sample neighbours on the CPU. Each batch is sampled by one thread."""

from collections import deque

import numpy as np

from dlexp.contracts import Adj, Allocate, Csr, Expander, Subgraph
from dlexp.index import Array
from dlexp.runtime.memory import page_aligned, typed
from dlexp.samplers.neighbor import kernels

EVERY = 2**31


def hop_stream(stream: int, hop: int) -> int:
    """Return the 32-bit random seed of one hop, given `stream`, the seed of the whole batch."""
    return (stream + hop * 0x9E3779B9) % 2**32


class _Scratch:
    """The working memory for sampling one batch, which later batches reuse.

    `labels` maps a node's id to its position in `nodes`, or to -1 if it has not been reached.
    """

    def __init__(self, nodes: int, seeds: int, most_edges: int) -> None:
        self.seeds = seeds
        self.labels = np.full(nodes, -1, np.int32)
        self.marks = np.zeros(most_edges + 1, np.int64)
        self.nodes = np.empty(nodes + seeds + 1, np.int64)
        self.spans = np.empty((nodes + seeds, 2), np.int64)


class HostExpander(Expander):
    """Samples the neighbourhoods of seed nodes with numba kernels. Threads may share it.

    Args:
        csr: The graph's in-edges.
        fanout: The number of edges to draw for each node, by hop. -1 takes all.
        frontier: Whether a hop draws for "all" nodes so far, or only for the "new" ones.
    """

    def __init__(self, csr: Csr, fanout: list[int], frontier: str) -> None:
        self.details = {"sampling": "numba"}
        self._csr = csr
        self._fanout = [EVERY if count < 0 else count for count in fanout]
        self._only_new = frontier == "new"
        self._most_edges = int(np.diff(csr.indptr).max())
        self._idle: deque[_Scratch] = deque()
        self.expand(np.zeros(0, np.int64), 0, page_aligned)  # compile the kernels now

    def expand(self, seeds: Array, stream: int, memory: Allocate) -> Subgraph:
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = None
        if scratch is None or scratch.seeds < len(seeds):
            scratch = _Scratch(len(self._csr.indptr) - 1, len(seeds), self._most_edges)
        nodes, labels = scratch.nodes, scratch.labels
        first, count, drawn, adjs = 0, len(seeds), 0, []
        nodes[:count] = seeds
        kernels.label_seeds(nodes[:count], labels)
        kept = np.empty((3, 0), np.int64)
        for hop, fanout in enumerate(self._fanout):
            spans = scratch.spans[: count - first]
            due = kernels.look_up(self._csr.indptr, nodes[first:count], fanout, spans)
            block = typed(memory, (3, (old := kept.shape[1]) + due), np.int64)
            block[:, :old] = kept
            sources, targets, picks = (row[old:] for row in block)
            key = hop_stream(stream, hop)
            kernels.pick(spans, first, fanout, key, scratch.marks, picks, targets)
            kernels.load(self._csr.edges, picks, sources)
            found = kernels.relabel(sources, labels, nodes, count)
            adjs.append(Adj(block[:2], block[2], (found, count)))
            if self._only_new:
                first, kept = count, block
            count, drawn = found, drawn + due
        kernels.forget(nodes, labels, n_id := typed(memory, (count,), np.int64))
        self._idle.append(scratch)  # not reused after an error, which may leave labels set
        return Subgraph(n_id, adjs[::-1], drawn)
