"""Adapt Quiver's sampler to dlexp's `Expander`."""

import threading

import quiver
import torch

from dlexp.contracts import Csr, Subgraph
from dlexp.runtime.memory import shared_tensor
from dlexp.samplers.peer import PeerExpander, resampled


class QuiverExpander(PeerExpander):
    """Runs Quiver's `GraphSageSampler`, which reports no edge ids.

    Quiver follows out-edges, so it is given dlexp's in-edges as its out-edges.
    """

    def __init__(self, csr: Csr, fanout: list[int], mode: str, device: str) -> None:
        self.details = {"sampling": f"quiver {mode}"}
        # The graph is passed as a CSR. From an edge list, Quiver would merge duplicate edges and
        # drop isolated nodes at the end.
        topology = quiver.CSRTopo(
            indptr=shared_tensor(csr.indptr).clone(),
            indices=shared_tensor(csr.edges)[:, 0].long().contiguous(),
        )
        number = -1 if mode == "CPU" else torch.device(device).index
        self._theirs = quiver.pyg.GraphSageSampler(topology, fanout, number, mode)
        self._theirs.lazy_init_quiver()
        self._lock = threading.Lock()

    def distinct(self, seeds: torch.Tensor) -> Subgraph:
        with self._lock:  # Quiver holds the GIL while it samples, so the lock costs nothing
            if seeds.is_cuda:  # Quiver's CUDA streams do not wait for the caller's stream
                torch.cuda.current_stream(seeds.device).synchronize()
            n_id, _, adjs = self._theirs.sample(seeds)
            if seeds.is_cuda:
                torch.cuda.default_stream(seeds.device).synchronize()
        return resampled(n_id, adjs)
