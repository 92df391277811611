"""Read a graph's arrays from an .npz file, a .pt file, or the folders of Reddit and OGB."""

import gzip
import math
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dlexp.contracts import Store
from dlexp.errors import UsageError, require
from dlexp.fields.npy import BadArray, read_member, view
from dlexp.formats.scan import is_clutter
from dlexp.formats.stream import open_key
from dlexp.index import Array

Arrays = Mapping[str, Callable[[], Any]]
"""Maps each array's name to a function that reads it.

Reading lazily lets the caller free one large array before it loads the next.
"""
_OLD_TORCH = b"\x80\x02\x8a\x0a"  # how a file in torch's old format starts
_LONGEST_LINE = 1 << 20
_OGB_SPLITS = {"train_mask": "train", "val_mask": "valid", "test_mask": "test"}
_OGB_ADDS_INVERSE_EDGES = {"sales_ranking": True, "time": False}
"""OGB's choice for ogbn-products and ogbn-arxiv, by the name of the split's folder."""


class Layout(NamedTuple):
    """The files that make up one graph, and the function that reads them."""

    store: Store
    files: dict[str, tuple[str, int]]
    """The key and size of each file, by its role, such as "graph" or "edge.csv.gz"."""
    read: Callable[["Layout", list[str]], Arrays]
    """Returns the arrays. It appends a note to the list for whatever it joins or converts."""
    max_bytes: float = math.inf
    """The largest size that one array may have."""
    add_inverse_edges: bool = False
    """Whether each stored edge also gets its reverse. Only OGB's layout uses this."""

    @property
    def ogb_split(self) -> str:
        """The name of OGB's split folder, by which one OGB dataset is told from another."""
        key = self.files.get("train.csv.gz", ("", 0))[0]
        return key.rpartition("/")[0].rpartition("/")[2]

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise BadArray(f"it claims {size / 1e6:,.0f} MB, over dataset.max_graph_mb")

    def open(self, role: str, piece: int = 1 << 24) -> Any:
        """Open the file with this role as a seekable stream that reads `piece` bytes at a time."""
        return open_key(self.store, *self.files[role], piece)


def find(store: Store) -> Layout:
    """Find the graph in the store. Raise `UsageError` unless it holds exactly one."""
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


def with_edge_direction(layout: Layout, add_inverse_edges: bool | None) -> Layout:
    """Return the layout with `add_inverse_edges` settled, or raise if it would be a guess.

    OGB stores each edge once, and its files do not say whether the graph is directed.

    Args:
        layout: What `find` returned.
        add_inverse_edges: `dataset.add_inverse_edges`. None follows OGB for its known datasets.
    """
    where = layout.store.where()
    if layout.read is not _ogb:
        if add_inverse_edges:
            raise UsageError(
                f"dataset.add_inverse_edges applies only to OGB's CSV files, and {where} has "
                "none. Save both directions in its edge_index."
            )
        return layout
    if add_inverse_edges is None:
        add_inverse_edges = _OGB_ADDS_INVERSE_EDGES.get(layout.ogb_split)
    if add_inverse_edges is None:
        raise UsageError(
            f"{where} is neither ogbn-products nor ogbn-arxiv, and OGB's files do not say whether "
            "a graph is directed. Set dataset.add_inverse_edges=true if it is undirected, or "
            "false if it is directed."
        )
    return layout._replace(add_inverse_edges=add_inverse_edges)


def _npz(layout: Layout, role: str) -> Arrays:
    archive = zipfile.ZipFile(layout.open(role))

    def read(info: zipfile.ZipInfo) -> Array:
        try:
            layout.check_size(info.file_size)
            return view(read_member(archive, info), None, 0)
        except BadArray as reason:
            raise BadArray(f"{info.filename}: {reason}") from None

    return {info.filename.removesuffix(".npy"): partial(read, info) for info in archive.infolist()}


def _one_file(layout: Layout, notes: list[str]) -> Arrays:
    """Read a lone file, which its content shows to be an .npz or a file that torch saved."""
    size = layout.files["graph"][1]
    if layout.open("graph", len(_OLD_TORCH)).read(len(_OLD_TORCH)) != _OLD_TORCH:
        arrays = _npz(layout, "graph")
        if not any(name.endswith("/data.pkl") for name in arrays):
            return arrays
        size = max(info.file_size for info in zipfile.ZipFile(layout.open("graph")).infolist())
    layout.check_size(size)
    from dlexp.datasets.graph.pyg import read_pyg

    return read_pyg(layout.open("graph"), layout.max_bytes, notes)


def _reddit(layout: Layout, notes: list[str]) -> Arrays:
    nodes, graph = _npz(layout, "reddit_data.npz"), _npz(layout, "reddit_graph.npz")
    kinds = nodes["node_types"]()
    return {
        "edge_index": lambda: np.stack([graph["row"](), graph["col"]()]),
        "x": lambda: nodes["feature"]().astype(np.float32, copy=False),
        "y": nodes["label"],
        **{name: partial(np.equal, kinds, n) for n, name in enumerate(_OGB_SPLITS, 1)},
    }


def _ogb(layout: Layout, notes: list[str]) -> Arrays:
    require("parquet", "pyarrow")
    from pyarrow import csv

    def table(name: str, dtype: Any) -> Array:
        options = csv.ReadOptions(autogenerate_column_names=True, use_threads=False)
        with gzip.open(layout.open(f"{name}.csv.gz")) as file:
            # The types are given, because Arrow would guess them from the first block alone.
            columns = file.readline(_LONGEST_LINE).count(b",") + 1
            file.seek(0)
            types = csv.ConvertOptions(
                column_types={f"f{n}": np.dtype(dtype).name for n in range(columns)}, null_values=[]
            )
            blocks, size = [], 0
            for block in csv.open_csv(file, options, convert_options=types):
                blocks.append(np.stack(block.columns, 1))
                if (size := size + blocks[-1].nbytes) > layout.max_bytes:
                    raise BadArray(f"{name}.csv.gz unpacks to more than dataset.max_graph_mb")
            return np.concatenate(blocks)

    def column(name: str) -> Array:
        return table(name, np.int64)[:, 0]

    def both_ways() -> Array:
        """Return each stored edge followed by its reverse, as OGB's own loader does."""
        pairs = table("edge", np.int32)
        return np.stack([pairs.ravel(), pairs[:, ::-1].ravel()])

    arrays: dict[str, Any] = {"edge_index": both_ways, "x": partial(table, "node-feat", np.float32)}
    if not layout.add_inverse_edges:
        arrays["edge_index"] = lambda: table("edge", np.int32).T
    if "num-node-list.csv.gz" in layout.files and (graphs := len(column("num-node-list"))) > 1:
        raise BadArray(f"it holds {graphs:,} graphs, and dlexp reads OGB's data sets of one")
    for name, file in {"y": "node-label", "num_nodes": "num-node-list", **_OGB_SPLITS}.items():
        if f"{file}.csv.gz" in layout.files:
            arrays[name] = partial(column, file)
    return arrays
