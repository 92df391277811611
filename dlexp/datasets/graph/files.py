"""Read a graph's arrays from the layouts that people have: .npz, .pt, Reddit's and OGB's."""

import gzip
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dlexp.contracts import Store
from dlexp.datasets.per_file import is_clutter
from dlexp.datasets.stream import open_key
from dlexp.errors import UsageError, require
from dlexp.index import Array

Arrays = Mapping[str, Callable[[], Any]]
"""Each is read when it is called, so that the edges can be gone before the features come."""
_PYG_CLASSES = ("data.Data", "data.DataEdgeAttr", "data.DataTensorAttr", "storage.GlobalStorage")
_OGB_SPLITS = {"train_mask": "train", "val_mask": "valid", "test_mask": "test"}


class Layout(NamedTuple):
    store: Store
    files: dict[str, tuple[str, int]]
    """The key and size of the file in each role."""
    read: Callable[["Layout"], Arrays]

    def open(self, role: str) -> Any:
        return open_key(self.store, *self.files[role])


def find(store: Store) -> Layout:
    own = store.file_size()
    sizes = {"": own} if own is not None else dict(store.list(is_clutter))

    def named(*endings: str) -> dict[str, tuple[str, int]]:
        found = {}
        for ending in endings:
            keys = sorted(key for key in sizes if f"/{key}".endswith(f"/{ending}"))
            if len(keys) > 1:
                raise UsageError(
                    f"{store.where()} has both {keys[0]} and {keys[1]}. Name one graph."
                )
            if keys:
                found[ending] = (keys[0], sizes[keys[0]])
        return found

    splits = [f"{name}.csv.gz" for name in _OGB_SPLITS.values()]
    for needed, more, read in (
        (["reddit_data.npz", "reddit_graph.npz"], [], _reddit),
        (["edge.csv.gz", "node-feat.csv.gz", "node-label.csv.gz", splits[0]],
         ["num-node-list.csv.gz", *splits[1:]], _ogb),
    ):  # fmt: skip
        if named(*needed[:2]):
            if absent := [name for name in needed if not named(name)]:
                raise UsageError(f"{store.where()} has no {absent[0]}, which this data set needs.")
            return Layout(store, named(*needed, *more), read)
    keys = [
        key for key in sorted(sizes) if not key or key.lower().endswith((".npz", ".pt", ".pth"))
    ]
    keys = [key for key in keys if not key.endswith(("pre_transform.pt", "pre_filter.pt"))]
    if len(keys) != 1:
        held = f"holds both {keys[0]} and {keys[1]}" if keys else "holds no graph, or is absent"
        raise UsageError(
            f"{store.where()} {held}. Set dataset.path to one .npz or .pt file, or to the folder "
            "of Reddit or ogbn-products."
        )
    return Layout(store, {"graph": (keys[0], sizes[keys[0]])}, _one_file)


def _npz(file: Any) -> Arrays:
    archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
    return {name: partial(archive.__getitem__, name) for name in archive.files}


def _one_file(layout: Layout) -> Arrays:
    arrays = _npz(layout.open("graph"))
    return _pyg(layout.open("graph")) if any(n.endswith("/data.pkl") for n in arrays) else arrays


def _pyg(file: Any) -> Arrays:
    """PyG's classes load as empty shells, so this needs no PyG and runs none of the file's code."""
    import torch

    shells: Any = [(type("Shell", (), {}), f"torch_geometric.data.{name}") for name in _PYG_CLASSES]
    with torch.serialization.safe_globals(shells):
        data = torch.load(file, "cpu", weights_only=True)
    data = data[0] if isinstance(data, tuple | list) else data  # a dataset's processed file
    data = data if isinstance(data, dict) else vars(data)
    data = vars(data["_store"])["_mapping"] if "_store" in data else data
    return {n: v.detach().numpy for n, v in data.items() if isinstance(v, torch.Tensor)}


def _reddit(layout: Layout) -> Arrays:
    nodes, graph = _npz(layout.open("reddit_data.npz")), _npz(layout.open("reddit_graph.npz"))
    kinds = nodes["node_types"]()
    return {
        "edge_index": lambda: np.stack([graph["row"](), graph["col"]()]),
        "x": lambda: nodes["feature"]().astype(np.float32, copy=False),
        "y": nodes["label"],
        **{name: partial(np.equal, kinds, n) for n, name in enumerate(_OGB_SPLITS, 1)},
    }


def _ogb(layout: Layout) -> Arrays:
    require("parquet", "pyarrow")
    from pyarrow import csv

    def table(name: str, dtype: Any) -> Array:
        options = csv.ReadOptions(autogenerate_column_names=True, use_threads=False)
        with gzip.open(layout.open(f"{name}.csv.gz")) as file:
            # Types are given, since they would be guessed from the first block alone.
            columns = file.readline().count(b",") + 1
            file.seek(0)
            types = csv.ConvertOptions(
                column_types={f"f{n}": np.dtype(dtype).name for n in range(columns)}, null_values=[]
            )
            blocks = csv.open_csv(file, options, convert_options=types)
            return np.concatenate([np.stack(block.columns, 1) for block in blocks])

    def column(name: str) -> Array:
        return table(name, np.int64)[:, 0]

    def both_ways() -> Array:
        """Each edge is stored once. Its reverse follows it, as in OGB's own loader."""
        pairs = table("edge", np.int32)
        return np.stack([pairs.ravel(), pairs[:, ::-1].ravel()])

    arrays: dict[str, Any] = {"edge_index": both_ways, "x": partial(table, "node-feat", np.float32)}
    for name, file in {"y": "node-label", "num_nodes": "num-node-list", **_OGB_SPLITS}.items():
        if f"{file}.csv.gz" in layout.files:
            arrays[name] = partial(column, file)
    return arrays
