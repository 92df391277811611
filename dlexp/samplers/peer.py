"""The base of the adapters for other libraries' graph samplers."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch

from dlexp.contracts import Adj, Allocate, Expander, Subgraph


class PeerExpander(Expander):
    """Adapts a library's sampler that cannot take the same seed node twice in a batch.

    A subclass implements `distinct`, which samples for seeds without repeats. `expand` then gives
    each repeated seed a copy of the edges of its first occurrence.
    """

    @abstractmethod
    def distinct(self, seeds: torch.Tensor) -> Subgraph: ...

    def expand(self, seeds: Any, stream: int, memory: Allocate) -> Subgraph:
        seeds = torch.as_tensor(seeds)
        found = np.unique(seeds.cpu().numpy(), return_index=True, return_inverse=True)
        if not (extra := len(seeds) - len(found[0])):
            return self.distinct(seeds)
        once, firsts, which = (torch.from_numpy(part).to(seeds.device) for part in found)
        n_id, adjs, edges = self.distinct(once)
        moved = torch.cat([firsts, torch.arange(len(once), len(n_id)).to(firsts) + extra])
        repeats = [place for place in range(len(seeds)) if firsts[which[place]] != place]

        def widened(adj: Adj) -> Adj:
            """Renumber a hop for the full list of seeds, and add the repeated seeds' edges."""
            edge_index, e_id = [moved[adj.edge_index]], [adj.e_id]
            for place in repeats:
                own = adj.edge_index[1] == which[place]
                edge_index.append(edge_index[0][:, own])
                edge_index[-1][1] = place
                e_id.append(adj.e_id[own] if len(adj.e_id) else adj.e_id)
            size = (adj.size[0] + extra, adj.size[1] + extra)
            return Adj(torch.cat(edge_index, 1), torch.cat(e_id), size)

        return Subgraph(torch.cat([seeds, n_id[len(once) :]]), [*map(widened, adjs)], edges)


def resampled(n_id: torch.Tensor, hops: list[Any]) -> Subgraph:
    """Build a `Subgraph` from hops that each drew edges for every node reached so far.

    Each of `hops` is a tuple `(edge_index, e_id, size)`, as PyG's older sampler returns it.
    """
    adjs = [  # Quiver's empty `e_id` is on the host even if its edges are on a GPU
        Adj(edges, e_id.to(edges), (int(size[0]), int(size[1]))) for edges, e_id, size in hops
    ]
    return Subgraph(n_id, adjs, sum(adj.edge_index.shape[1] for adj in adjs))
