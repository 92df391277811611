"""Read a saved PyG `Data`: one graph, a list of graphs, or a dataset's processed file."""

from functools import partial
from typing import Any

import torch

from dlexp.datasets.graph.files import Arrays
from dlexp.fields.npy import BadArray

_CLASSES = ("data.Data", "data.DataEdgeAttr", "data.DataTensorAttr", "storage.GlobalStorage")
Tensors = dict[str, torch.Tensor]


def read_pyg(file: Any, max_bytes: float, notes: list[str]) -> Arrays:
    """Return the arrays of a file that torch saved. Several graphs become their disjoint union.

    PyG's classes are loaded as empty placeholder classes, so this needs no PyG and runs no code
    from the file.

    Args:
        file: The open file.
        max_bytes: The largest size that one array may have.
        notes: Receives a note for whatever is converted, joined or left out.
    """
    shells: Any = [(type("Shell", (), {}), f"torch_geometric.data.{name}") for name in _CLASSES]
    with torch.serialization.safe_globals(shells):
        data = torch.load(file, "cpu", weights_only=True)
    items = list(data) if isinstance(data, tuple | list) else [data]

    def plain(item: Any) -> Tensors:
        return {n: _plain(n, t, max_bytes, notes) for n, t in _tensors(item).items() if _is_used(n)}

    second = _tensors(items[1]) if len(items) > 1 else {}
    # a processed file holds (tensors, slices)
    if "edge_index" in second and second["edge_index"].ndim == 1:
        tensors = _union(plain(items[0]), second, notes)
    elif "edge_index" in second:
        tensors = _union(*_joined([plain(item) for item in items]), notes)
    else:
        tensors = plain(items[0])
    unused = {
        name: partial(torch.Tensor.numpy, t)
        for name, t in _tensors(items[0]).items()
        if not _is_used(name)
    }
    return {name: tensor.numpy for name, tensor in tensors.items()} | unused


def _is_used(name: str) -> bool:
    return name in ("x", "y", "edge_index", "num_nodes") or name.endswith("_mask")


def _tensors(data: Any) -> Tensors:
    """Return the tensors of a `Data` object or a dict, by name."""
    data = data if isinstance(data, dict) else getattr(data, "__dict__", {})
    data = vars(data["_store"])["_mapping"] if "_store" in data else data
    return {name: value for name, value in data.items() if isinstance(value, torch.Tensor)}


def _plain(name: str, tensor: torch.Tensor, max_bytes: float, notes: list[str]) -> torch.Tensor:
    """Return the tensor in dense form, with a dtype that NumPy has."""
    narrow = tensor.is_floating_point() and tensor.dtype not in (
        torch.half,
        torch.float,
        torch.double,
    )
    if (size := tensor.numel() * (4 if narrow else tensor.element_size())) > max_bytes:
        raise BadArray(f"{name} would take {size / 1e6:,.0f} MB, over dataset.max_graph_mb")
    if tensor.layout != torch.strided:
        if name == "edge_index":
            raise BadArray("edge_index is a sparse matrix. Save its indices, as 2 x edges")
        notes.append(f"{name} is sparse in the file, and is made dense.")
        tensor = tensor.to_dense()
    if narrow:
        notes.append(f"{name} is {tensor.dtype} in the file, and is made float32.")
        tensor = tensor.float()
    return tensor.detach()


def _joined(graphs: list[Tensors]) -> tuple[Tensors, Tensors]:
    """Concatenate the graphs' tensors as PyG does. Return them, and where each graph starts."""
    joined, slices = {}, {}
    for name in graphs[0]:
        if lacking := [number for number, graph in enumerate(graphs) if name not in graph]:
            raise BadArray(f"graph {lacking[0]} of its {len(graphs):,} graphs has no {name}")
        axis, parts = int(name == "edge_index"), [torch.atleast_1d(g[name]) for g in graphs]
        joined[name] = torch.cat(parts, axis)
        slices[name] = torch.tensor([0, *(part.shape[axis] for part in parts)]).cumsum(0)
    return joined, slices


def _union(joined: Tensors, slices: Tensors, notes: list[str]) -> Tensors:
    """Return the disjoint union of concatenated graphs, whose nodes are numbered in sequence."""
    if "x" not in slices or (graphs := len(slices["x"]) - 1) < 2:
        return joined
    nodes, edges, counts = slices["x"], joined["edge_index"], slices["edge_index"].diff()
    if len(counts) != graphs or (counts < 0).any() or counts.sum() != edges.shape[-1]:
        raise BadArray(f"the slices of its {graphs:,} graphs do not fit edge_index")
    if ((edges < 0) | (edges >= nodes.diff().repeat_interleave(counts))).any():
        raise BadArray(f"one of its {graphs:,} graphs has an edge to a node that it lacks")
    union = {n: t for n, t in joined.items() if n in slices and slices[n].equal(nodes)}
    union["edge_index"] = edges + nodes[:-1].repeat_interleave(counts)
    notes.append(f"The file holds {graphs:,} graphs, which are read as their disjoint union.")
    if left_out := sorted(joined.keys() - union.keys() - {"num_nodes"}):
        notes.append(f"{' and '.join(left_out)} has no row for each node, and is left out.")
    return union
