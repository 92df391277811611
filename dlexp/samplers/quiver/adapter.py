"""Quiver follows out-edges, so it gets our in-edges as if they were. It reports no edge ids."""

import threading

import quiver
import torch

from dlexp.contracts import Csr, Subgraph
from dlexp.runtime.memory import shared_tensor
from dlexp.samplers.peer import Peer, resampled


class Sage(Peer):
    def __init__(self, csr: Csr, fanout: list[int], mode: str, device: str) -> None:
        self.details = {"sampling": f"quiver {mode}"}
        # As a CSR: from an edge list it would merge duplicates and drop the last isolated nodes.
        topology = quiver.CSRTopo(
            indptr=shared_tensor(csr.indptr).clone(),
            indices=shared_tensor(csr.edges)[:, 0].long().contiguous(),
        )
        number = -1 if mode == "CPU" else torch.device(device).index
        self._theirs = quiver.pyg.GraphSageSampler(topology, fanout, number, mode)
        self._theirs.lazy_init_quiver()
        self._lock = threading.Lock()

    def distinct(self, seeds: torch.Tensor) -> Subgraph:
        with self._lock:  # it holds the GIL while it samples, so this costs nothing
            if seeds.is_cuda:  # its streams are not ordered against the caller's
                torch.cuda.current_stream(seeds.device).synchronize()
            n_id, _, adjs = self._theirs.sample(seeds)
            if seeds.is_cuda:
                torch.cuda.default_stream(seeds.device).synchronize()
        return resampled(n_id, adjs)
