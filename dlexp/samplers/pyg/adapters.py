"""Run PyG's samplers on a graph that is already sorted by target, and map edge ids back."""

import copy
from itertools import accumulate

import torch
from torch_geometric import loader, sampler
from torch_geometric.data import Data

from dlexp.contracts import Adj, Csr, Subgraph
from dlexp.runtime.memory import shared_tensor
from dlexp.samplers.peer import PeerExpander, resampled


def _sorted_edges(csr: Csr) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the graph as an `edge_index` sorted by target, and each edge's original id."""
    sources, e_id = shared_tensor(csr.edges).T.long().contiguous()
    return torch.stack([sources, torch.repeat_interleave(shared_tensor(csr.indptr).diff())]), e_id


class PygExpander(PeerExpander):
    """Runs the sampler behind PyG's `NeighborLoader`.

    That sampler expands only newly reached nodes, so `frontier=all` takes one call for each hop.
    """

    def __init__(self, csr: Csr, fanout: list[int], frontier: str) -> None:
        self.details = {"sampling": "pyg-lib"}
        edge_index, self._e_id = _sorted_edges(csr)
        data = Data(edge_index=edge_index, num_nodes=len(csr.indptr) - 1)
        self._whole = sampler.NeighborSampler(data, fanout, is_sorted=True)
        self._hops = [copy.copy(self._whole) for _ in fanout if frontier == "all"]
        for hop, count in zip(self._hops, fanout, strict=False):
            hop.num_neighbors = [count]

    def _call(self, theirs: sampler.NeighborSampler, seeds: torch.Tensor) -> Subgraph:
        out = theirs.sample_from_nodes(sampler.NodeSamplerInput(None, seeds))
        edge_index, e_id = torch.stack([out.row, out.col]), self._e_id.index_select(0, out.edge)
        nodes = list(accumulate(out.num_sampled_nodes))
        adjs = [
            Adj(edge_index[:, :count], e_id[:count], (nodes[hop + 1], nodes[hop]))
            for hop, count in enumerate(accumulate(out.num_sampled_edges))
        ]
        return Subgraph(out.node, adjs[::-1], len(e_id))

    def distinct(self, seeds: torch.Tensor) -> Subgraph:
        if not self._hops:
            return self._call(self._whole, seeds)
        adjs: list[Adj] = []
        for hop in self._hops:
            sampled = self._call(hop, seeds)
            seeds, adjs = sampled.n_id, [*sampled.adjs, *adjs]
        return resampled(seeds, adjs)


class LegacyPygExpander(PeerExpander):
    """Runs PyG's older `NeighborSampler`, which expands all nodes in every hop."""

    def __init__(self, csr: Csr, fanout: list[int]) -> None:
        self.details = {"sampling": "torch-sparse"}
        edge_index, self._e_id = _sorted_edges(csr)
        self._theirs = loader.NeighborSampler(edge_index, fanout, num_nodes=len(csr.indptr) - 1)

    def distinct(self, seeds: torch.Tensor) -> Subgraph:
        _, n_id, adjs = self._theirs.sample(seeds)
        hops = adjs if isinstance(adjs, list) else [adjs]
        return resampled(n_id, [(edges, self._e_id[at], size) for edges, at, size in hops])
