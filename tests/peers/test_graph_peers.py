"""The real PyG and Quiver. `make test-peers` runs these, in the environment that has them."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, InMemoryDataset

import dlexp
from dlexp.testing import check_dataset
from tests.graphs import CORA, check_epoch, graph_batches, save_odd_graph, uniformity
from tests.support import experiment


@pytest.mark.parametrize("fanout", [[4, 3], [-1], [2, -1, 1]])
@pytest.mark.parametrize(
    ("words", "frontier"),
    [
        ("sampler=pyg", "new"),
        ("sampler=pyg", "all"),
        ("sampler=pyg sampler.api=legacy", "all"),
        ("sampler=quiver", "all"),
    ],
)
def test_they_keep_our_contract(words, frontier, fanout):
    for path, loader, size in ((CORA, "torch", 64), (save_odd_graph("odd.npz"), "pipeline", 6)):
        more = [f"loader={loader}", f"loader.batch_size={size}"]
        check_epoch(path, fanout, frontier, *words.split(), *more, e_id="quiver" not in words)


def test_pyg_lib_passes_the_test_of_uniformity_that_ours_is_held_to():
    torch.manual_seed(0)
    assert uniformity("stars.npz", "sampler=pyg") > 0.001


def test_a_run_says_which_sampler_ran():
    words = ["dataset=graph", f"dataset.path={CORA}", "epochs=1", "tracking.enabled=false"]
    results = dlexp.sweep([*words, "sampler=neighbor,pyg,quiver", "sampler.fanout=[-1,-1]"])
    assert [result.ran["sampling"] for result in results] == ["numba", "pyg-lib", "quiver CPU"]
    assert len({result.epochs[0].graph.edges for result in results}) == 1


def test_a_saved_data_and_a_processed_dataset_are_read():
    data = Data(**{name: torch.from_numpy(array) for name, array in np.load(CORA).items()})
    torch.save(data, "data.pt")
    InMemoryDataset.save([data], "processed.pt")
    ours, *theirs = (
        graph_batches(p, "loader=pipeline")[0] for p in (CORA, "data.pt", "processed.pt")
    )
    assert all(batch[name].equal(ours[name]) for batch in theirs for name in ("n_id", "x", "y"))


def test_several_graphs_are_pygs_own_batch_of_them():
    graphs = [
        Data(x=torch.rand(n, 2), edge_index=torch.randint(n, (2, 9)), y=torch.arange(n))
        for n in (5, 3, 8)
    ]
    theirs = Batch.from_data_list(graphs)
    torch.save(graphs, "list.pt")
    InMemoryDataset.save(graphs, "processed.pt")
    words = ["loader=pipeline", "dataset.seeds=all", "sampler.fanout=[-1]", "sampler.shuffle=false"]
    for path in ("list.pt", "processed.pt"):
        (ours,) = graph_batches(path, *words)
        edges, e_id, _ = ours["adjs"][0]
        assert ours["n_id"][edges[:, e_id.argsort()]].equal(theirs.edge_index)
        assert ours["x"].equal(theirs.x) and ours["y"].equal(theirs.y)


@pytest.mark.parametrize("sampler", ["pyg", "quiver"])
def test_the_checks_that_ship(sampler):
    """With every neighbour, since these samplers draw from their libraries' own generators."""
    words = ["dataset=graph", f"dataset.path={CORA}", f"sampler={sampler}", "sampler.fanout=-1"]
    built = experiment(*words)
    check_dataset(built.dataset, sampler=built.sampler)
