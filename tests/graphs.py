"""What every graph sampler is held to."""

from collections import Counter

import numpy as np
import torch
from scipy.stats import chisquare

import dlexp
from tests.support import REPO

CORA = REPO / "tests/data/cora/cora.npz"


def save_graph(path, edge_index, nodes, **more):
    x = np.arange(nodes * 3, dtype=np.float32).reshape(nodes, 3)
    arrays = {"edge_index": edge_index, "x": x, "y": np.arange(nodes) % 7}
    np.savez(path, **arrays | {"train_mask": np.ones(nodes, bool)} | more)
    return path


def save_odd_graph(path):
    """Directed, with self-loops, duplicate edges, isolated last nodes and repeated seeds."""
    edges = np.random.default_rng(0).integers(0, 30, (2, 150))
    edges = np.concatenate([edges, edges[:, :40], [[3, 4], [3, 4]]], 1)
    return save_graph(path, edges, 34, train_mask=np.array([3, 33, 3, 5, 7, 3, 32, 4, 9, 9, 1]))


def graph_batches(path, *words):
    with dlexp.batches(["dataset=graph", f"dataset.path={path}", *words]) as batches:
        return list(batches)


def check_epoch(path, fanout, frontier, *words, e_id=True):
    graph = dict(np.load(path))
    mask = graph["train_mask"]
    seeds = np.flatnonzero(mask) if mask.dtype == bool else mask
    words = [f"sampler.fanout={fanout}", f"sampler.frontier={frontier}", *words]
    batches = graph_batches(path, *words)
    assert sorted(torch.cat([batch["id"] for batch in batches])) == list(range(len(seeds)))
    for batch in batches:
        n_id, count = batch["n_id"].cpu().numpy(), len(batch["id"])
        assert np.array_equal(n_id[:count], own := seeds[batch["id"].numpy()])
        assert len(set(n_id)) == len(n_id) - count + len(set(own))
        assert np.array_equal(batch["x"].cpu(), graph["x"][n_id])
        assert np.array_equal(batch["y"].cpu(), graph["y"][own])
        assert [adj.size[1] for adj in batch["adjs"]] == [
            *(a.size[0] for a in batch["adjs"][1:]),
            count,
        ]
        _check_hops(graph, n_id, batch["adjs"], fanout, frontier, e_id)
    return batches


def _check_hops(graph, n_id, adjs, fanout, frontier, has_e_id):
    degrees = np.bincount(graph["edge_index"][1], minlength=len(graph["x"]))[n_id]
    there, due = Counter(zip(*graph["edge_index"].tolist(), strict=True)), []
    assert adjs[0].size[0] == len(n_id)
    for most, adj in zip(fanout, adjs[::-1], strict=True):
        edge_index, e_id, (sources, targets) = adj.to("cpu")
        assert edge_index.dtype == e_id.dtype == torch.int64
        due = due if frontier == "new" else []
        due += [d if most < 0 else min(d, most) for d in degrees[len(due) : targets]]
        assert edge_index[1].bincount(minlength=targets).tolist() == due
        assert set(range(targets, sources)) == set(edge_index[0].tolist()) - set(range(targets))
        drawn = Counter(zip(*edge_index.tolist(), strict=True))
        assert all(times <= there[n_id[s], n_id[t]] for (s, t), times in drawn.items())
        if has_e_id:
            assert np.array_equal(graph["edge_index"][:, e_id.numpy()], n_id[edge_index.numpy()])
            assert len({*zip(e_id.tolist(), edge_index[1].tolist(), strict=True)}) == len(e_id)


def uniformity(path, *words):
    """The p-value that each three of seven neighbours are drawn equally often."""
    targets = np.arange(7, 14_007)
    edges = np.stack([np.tile(np.arange(7), len(targets)), targets.repeat(7)])
    save_graph(path, edges, 14_007, train_mask=targets)
    subsets = Counter()
    for batch in graph_batches(path, "sampler.fanout=3", "loader.workers=0", *words):
        sources, owners = batch["adjs"][0].edge_index
        bits = 2 ** batch["n_id"][sources]
        subsets.update(torch.zeros_like(batch["id"]).index_add(0, owners, bits).tolist())
    assert len(subsets) == 35
    return chisquare(list(subsets.values())).pvalue
