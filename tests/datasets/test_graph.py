import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlexp
from dlexp.datasets.graph import Graph
from dlexp.datasets.graph.kernels import collect
from dlexp.storage.posix import Folder
from dlexp.tally import Tally
from tests.graphs import CORA, check_epoch, graph_batches, save_graph, save_odd_graph
from tests.support import experiment, keys_of

PLAIN = ["loader=pipeline", "sampler.shuffle=false", "sampler.fanout=[3,2]"]


def contents(path, *words):
    (batch,) = graph_batches(path, *words, *PLAIN)
    hops = [part.tolist() for adj in batch.pop("adjs") for part in adj[:2]]
    return hops, {name: (value.dtype, value.tolist()) for name, value in batch.items()}


@pytest.mark.parametrize("features", ["index", "host", "cached"])
@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_every_way_of_gathering_gives_the_tables_rows(loader, features):
    words = [f"loader={loader}", f"dataset.features={features}", "loader.batch_size=32"]
    check_epoch(CORA, [3, 3], "all", *words)


@given(st.integers(1, 5000), st.integers(0, 63), st.lists(st.integers(0, 9), max_size=200))
def test_rows_of_any_width_land_at_any_alignment(width, offset, n_id):
    table = np.random.default_rng(0).integers(1, 256, (10, width), np.uint8)
    memory = np.zeros(len(n_id) * width + 128, np.uint8)
    out = memory[offset : offset + len(n_id) * width].reshape(-1, width)
    collect(table.ctypes.data + width * np.array(n_id, np.int64), out)
    assert np.array_equal(out, table[n_id]) and np.count_nonzero(memory) == out.size


@pytest.mark.slow
def test_the_figures_of_a_run_on_two_ranks(tmp_path):
    edges = [[0] * 9 + [1, 2, 3], [*range(1, 10), 4, 5, 6]]  # node 0 is the hottest
    path = save_graph(tmp_path / "g.npz", np.array(edges), 10, train_mask=np.array([4, 5, 6, 7]))
    words = ["dataset=graph", f"dataset.path={path}", "sampler.fanout=-1", "loader.batch_size=1"]
    words += ["dataset.features=cached", "dataset.cache_size=12", "loader=pipeline", "ranks=2"]
    result = dlexp.run([*words, "epochs=2", "tracking.enabled=false"])
    work, summary = result.epochs[1].graph, result.summary
    assert (work.edges, work.nodes, work.gather_bytes, work.cache_hits) == (7, 11, 132, 4)
    assert summary.edges_per_s == 7 / work.sample_active_s
    assert summary.gather_bytes_per_s == 132 / work.gather_active_s
    assert work.sample_active_s < result.epochs[1].seconds and summary.cache_hit_rate == 4 / 11
    assert "storage affects only the listing" in result.notes[0]


def test_a_stage_is_active_once_however_many_threads_are_in_it():
    tally = Tally(spans={"sample": [(5, 6), (0, 3), (1, 2), (2, 4)]})
    assert (tally.active_s("sample"), tally.active_s("gather")) == (5, None)


def test_raw_reddit_ogb_and_a_remote_file_give_the_same_graph(tmp_path, minio):
    rng = np.random.default_rng(1)
    pairs, x = rng.integers(0, 20, (60, 2)), rng.integers(0, 8, (20, 3)) / 4
    edges, y = np.array([e for a, b in pairs for e in ((a, b), (b, a))]).T, np.arange(20) % 7
    save_graph("g.npz", edges, 20, x=x.astype("f4"), train_mask=y == 1)
    os.makedirs("reddit/raw")
    np.savez("reddit/raw/reddit_data.npz", feature=x, label=y, node_types=y)
    scipy.sparse.save_npz("reddit/raw/reddit_graph.npz", scipy.sparse.coo_matrix((edges[0], edges)))
    for name, table in {
        "raw/edge": pairs, "raw/node-feat": x, "raw/node-label": y, "raw/num-node-list": [20],
        "split/sales_ranking/train": [1, 8, 15],
    }.items():  # fmt: skip
        os.makedirs(Path("ogb", name).parent, exist_ok=True)
        np.savetxt(f"ogb/{name}.csv.gz", table, "%g", ",")
    expected = contents("g.npz")
    assert contents("reddit", "dataset=reddit") == expected
    assert contents("ogb", "dataset=ogbn_products") == expected
    minio.backing.open("graphs").write("g.npz", Path("g.npz").read_bytes())
    remote = [
        "storage=s3",
        "storage.client=boto3",
        *keys_of(minio.settings),
        "dataset.rebuild=true",
    ]
    assert contents("s3://bench/graphs/g.npz", *remote) == expected
    Path("ogb/raw/num-node-list.csv.gz").write_bytes(gzip.compress(b"21\n"))
    with pytest.raises(dlexp.UsageError, match="20 rows, and num_nodes has 21"):
        contents("ogb")


def test_the_csr_is_kept_until_the_file_changes(tmp_path):
    def kept(value):
        save_graph(tmp_path / "g.npz", np.array([[value], [1]]), 77)
        index = Graph().index(Folder(str(tmp_path)))
        assert index.arrays["edges"].tolist() == [[value, 0]]
        return "kept from an earlier run" in index.notes[0]

    assert [kept(5), kept(5), kept(6)] == [False, True, False]
    assert os.listdir(tmp_path) == ["g.npz"]


def test_arrays_in_any_layout_and_a_graph_without_edges(tmp_path):
    odd = dict(np.load(save_odd_graph("odd.npz")))
    odd |= {
        "x": np.asfortranarray(odd["x"]).astype(">f4"),
        "edge_index": odd["edge_index"].astype(">u2"),
    }
    np.savez_compressed("other.npz", **odd)
    assert contents("other.npz") == contents("odd.npz")
    check_epoch(save_graph("bare.npz", np.zeros((2, 0), int), 3), [2], "all", "loader=pipeline")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": [[0], [4]]}, "edge_index .* names node 4, and x has rows 0 to 3"),
        ({"edge_index": [[-1], [2]]}, "names node -1"),
        ({"edge_index": [[2**32], [2]]}, "names node 4294967296"),
        ({"edge_index": [[0.5], [2]]}, "node ids are integers"),
        ({"edge_index": [[0, 1]] * 3}, r"is \[3, 2\]. It must be 2 x edges"),
        ({"x": np.zeros((3, 2))}, "has 3 rows, and y has 4"),
        ({"x": np.zeros(4)}, "nodes x features"),
        ({"x": np.array([{}] * 4)}, "Cannot read the graph"),
        ({"train_mask": [True] * 5}, "has 5 flags"),
        ({"train_mask": [2, 9]}, "train_mask .* names node 9"),
        ({"train_mask": [False] * 4}, "No samples"),
    ],
)
def test_a_bad_graph_is_named(change, message):
    good = dict(np.load(save_graph("g.npz", np.array([[0], [1]]), 4)))
    np.savez("g.npz", **good | change)
    with pytest.raises(dlexp.UsageError, match=message):
        contents("g.npz")


def test_a_cut_file_and_a_file_with_code_are_refused():
    Path("cut.npz").write_bytes(CORA.read_bytes()[:5000])
    torch.save({"x": Path()}, "code.pt")
    for name, message in (("cut.npz", "not a zip"), ("code.pt", "runs no code"), (".", "both")):
        with pytest.raises(dlexp.UsageError, match=message):
            contents(name)


def test_synthetic_products_has_its_skew_and_a_cache_in_proportion():
    dataset = experiment("dataset=ogbn_products", "dataset.synthetic.scale=0.01").dataset
    Path("g.npz").write_bytes(dataset.synthetic.content(0))
    degrees = np.bincount(np.load("g.npz")["edge_index"][1], minlength=24_490)
    high = degrees > degrees.mean()
    assert (high.mean(), degrees[high].sum() / degrees.sum()) == pytest.approx(
        (0.31, 0.77), abs=0.04
    )
    real = experiment("dataset=ogbn_products", "dataset.path=.").dataset
    assert (dataset.cache_bytes(2**40), real.cache_bytes(2**40)) == (2 * 2**20, 200 * 2**20)


def edges_of(path, *words):
    (batch,) = graph_batches(path, "dataset.seeds=all", *PLAIN, "sampler.fanout=[-1]", *words)
    return sorted(batch["n_id"][batch["adjs"][0].edge_index].T.tolist()), batch


BOTH_WAYS, ONE_WAY = [[0, 1], [0, 2], [1, 0], [2, 0]], [[1, 0], [2, 0]]


def save_ogb(split):
    tables = {"raw/edge": ONE_WAY, "raw/node-feat": np.eye(3), "raw/node-label": [0] * 3}
    for name, table in {**tables, f"split/{split}/train": [0]}.items():
        os.makedirs(Path("ogb", name).parent, exist_ok=True)
        np.savetxt(f"ogb/{name}.csv.gz", table, "%g", ",")


@pytest.mark.parametrize(("split", "edges"), [("time", ONE_WAY), ("sales_ranking", BOTH_WAYS)])
def test_ogb_is_directed_as_its_master_table_has_it(split, edges):
    save_ogb(split)
    for _ in ("built", "kept"):
        assert edges_of("ogb")[0] == edges


def test_the_direction_of_another_ogb_graph_is_never_guessed():
    save_ogb("other")
    assert edges_of("ogb", "dataset.add_inverse_edges=true")[0] == BOTH_WAYS
    assert edges_of("ogb", "dataset.add_inverse_edges=false")[0] == ONE_WAY
    with pytest.raises(dlexp.UsageError, match=r"Set dataset\.add_inverse_edges=true"):
        edges_of("ogb")
    save_graph("g.npz", np.array(ONE_WAY).T, 3)
    with pytest.raises(dlexp.UsageError, match="applies only to OGB"):
        edges_of("g.npz", "dataset.add_inverse_edges=true")


@pytest.mark.parametrize("layout", ["slices", "list"])
def test_several_graphs_are_their_disjoint_union(layout, caplog):
    graphs = [
        {
            "x": torch.full((n, 1), n),
            "edge_index": torch.tensor([[0], [n - 1]]),
            "y": torch.tensor([n]),
        }
        for n in (3, 2)
    ]
    joined = {
        name: torch.cat([g[name] for g in graphs], (name == "edge_index" and 1) or 0)
        for name in graphs[0]
    }
    slices = {"x": torch.tensor([0, 3, 5]), "edge_index": torch.arange(3), "y": torch.arange(3)}
    torch.save((joined, slices, None) if layout == "slices" else graphs, "g.pt")
    edges, batch = edges_of("g.pt")
    assert edges == [[0, 2], [3, 4]] and batch["x"][:, 0].tolist() == [3, 3, 3, 2, 2]
    assert "holds 2 graphs" in caplog.text and "y has no row for each node" in caplog.text


@pytest.mark.parametrize("kind", ["sparse", "bfloat16", "old"])
def test_features_as_torch_can_store_them(kind, caplog):
    eye = torch.eye(3)
    x = {"sparse": eye.to_sparse(), "bfloat16": eye.bfloat16(), "old": eye}[kind]
    graph = {"x": x, "edge_index": torch.tensor([[0], [1]])}
    torch.save(graph, "g.pt", _use_new_zipfile_serialization=kind != "old")
    assert edges_of("g.pt")[1]["x"].equal(eye)
    assert kind in caplog.text or kind == "old"


def test_a_graph_that_takes_far_more_than_its_file():
    edges = np.array([[0], [1]])
    np.savez_compressed("a.npz", x=np.zeros((1000, 1000)), edge_index=edges)
    torch.save(
        {"x": torch.zeros(1).expand(10**6, 10**6), "edge_index": torch.tensor(edges)}, "b.pt"
    )
    for words in (["a.npz", "dataset.max_graph_mb=1"], ["b.pt"]):
        with pytest.raises(dlexp.UsageError, match=r"x.* MB, over dataset\.max_graph_mb"):
            edges_of(*words)
