"""Checks for a process that was started with TRITON_INTERPRET=1."""

import itertools

import numpy as np
import torch

from dlexp.contracts import Context, Csr
from dlexp.datasets.graph import Graph, source
from dlexp.datasets.graph.hot_cold import HotCold
from dlexp.devices.cpu import HostPort
from dlexp.runtime.memory import page_aligned
from dlexp.samplers.neighbor import Neighbor
from dlexp.samplers.neighbor.device import DeviceExpander
from dlexp.samplers.neighbor.host import HostExpander
from dlexp.storage.posix import Folder
from dlexp.tally import Tally
from tests.graphs import CORA, save_odd_graph


def compare():
    for path in (CORA, save_odd_graph("odd.npz")):
        index = Graph().index(Folder(str(path)))
        csr, seeds = Csr(index.arrays["indptr"], index.arrays["edges"]), index.arrays["train_mask"]
        for options in itertools.product(([5, 3], [1, -1, 0]), ("all", "new")):
            ours = HostExpander(csr, *options).expand(seeds, 2**32 - 5, page_aligned)
            theirs = DeviceExpander(csr, *options, "cpu").expand(
                torch.tensor(seeds), 2**32 - 5, None
            )
            assert np.array_equal(ours.n_id, theirs.n_id) and ours.edges == theirs.edges
            for a, b in zip(ours.adjs, theirs.adjs, strict=True):
                assert all(map(np.array_equal, a, b))
    rng = np.random.default_rng(0)
    for dtype, width, cached in (("f4", 602, 20), ("f2", 7, 0), ("u1", 1, 50)):
        x, n_id = rng.integers(0, 200, (50, width)).astype(dtype), rng.integers(0, 50, 77)
        rows, hits = HotCold(x, hot := rng.permutation(50)[:cached], "cpu")(
            torch.tensor(n_id), None
        )
        assert np.array_equal(rows, x[n_id]) and hits == np.isin(n_id, hot).sum()
    check_arrival(index)


def check_arrival(index):
    """The path of a batch that is sampled on the device, with the CPU standing in for that."""
    Neighbor.open = lambda self, csr, device: DeviceExpander(csr, self.fanout, "all", "cpu")
    seeds = torch.tensor([3, 5])
    for features in ("host", "cached"):
        context = Context(0, {}, Neighbor(csr="device"), "cuda:0")
        opened = source.GraphSource(index, Graph(features=features), context)
        port, tally = HostPort(), Tally()
        batches = iter([{"id": seeds, "n_id": seeds, "stream": 1}])
        (batch,) = port.feed(batches, tally, source.OnDeviceStages(opened, port))
        assert np.array_equal(batch["x"], index.arrays["x"][batch["n_id"].numpy()])
        assert batch.keys() == {"id", "n_id", "x", "adjs"}
        assert tally.amounts["gather_bytes"] == batch["x"].nbytes and tally.active_s("gather")
