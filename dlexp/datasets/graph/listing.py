"""Validate a graph, build its CSR, and cache the result on disk for later runs."""

import hashlib
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from dlexp.contracts import Read, Store
from dlexp.datasets.graph import files
from dlexp.errors import DlexpError, UsageError, describe
from dlexp.fields.npy import BadArray
from dlexp.index import Array, Index
from dlexp.runtime import locks
from dlexp.runtime.host import cache_dir

_FORMAT = 2
# This many bytes at a file's end are hashed too. Most zip and gzip files end in checksums, which
# reveal a change that kept the modification time.
_TAIL = 1 << 16
_NOTE = "A graph is loaded before the epochs, so the storage affects only the listing time."


def index_graph(
    store: Store, rebuild: bool, max_bytes: float = math.inf, add_inverse_edges: bool | None = None
) -> Index:
    """Return an index that holds the graph's CSR, features, labels and masks.

    Args:
        store: The graph's file or folder.
        rebuild: Whether to read the graph anew, without using or filling dlexp's cache folder.
        max_bytes: The largest size that one array may have.
        add_inverse_edges: Whether an OGB graph is undirected. None follows OGB, where known.
    """
    layout = files.find(store)._replace(max_bytes=max_bytes)
    layout = files.with_edge_direction(layout, add_inverse_edges)
    if rebuild:
        index = _build(layout)
        return replace(index, notes=[_NOTE, *index.notes])
    graphs, note, partial = cache_dir().absolute() / "graphs", _NOTE, None
    try:
        graphs.mkdir(parents=True, exist_ok=True)
        folder = graphs / _identity(layout, graphs)
        partial = folder.with_suffix(".partial")
        with locks.held(folder.with_suffix(".lock"), f"the graph of {store.where()}"):
            if folder.exists():
                note += " This one was kept from an earlier run; dataset.rebuild=true times it."
            else:
                shutil.rmtree(partial, ignore_errors=True)
                _build(layout).save(partial)
                partial.rename(folder)
    except OSError as error:
        if partial:
            shutil.rmtree(partial, ignore_errors=True)
        raise UsageError(
            f"Cannot keep the graph in {graphs}: {error}. Set DLEXP_CACHE_DIR."
        ) from None
    index = Index.load(folder)
    return replace(index, notes=[note, *index.notes])


def _identity(layout: files.Layout, graphs: Path) -> str:
    """Return a hash of the graph's files, which names its folder in the cache.

    Hashing reads every byte, so the hash is remembered for as long as the files' versions stay.
    """
    store, places = layout.store, sorted(layout.files.items())
    versions = store.versions([key for _, (key, _) in places])
    memo = None
    if len(versions) == len(places):
        stamp = hashlib.sha256(bytes([_FORMAT, layout.add_inverse_edges]))
        for role, (key, size) in places:
            stamp.update(ascii((role, store.where(key), versions[key])).encode())
            stamp.update(store.read(Read(key, max(size - _TAIL, 0), min(size, _TAIL))))
        memo = graphs / f"{stamp.hexdigest()[:24]}.hash"
        if memo.exists() and (known := memo.read_text()):
            return known
    digest = hashlib.sha256(ascii((_FORMAT, layout.add_inverse_edges)).encode())
    for role, _ in places:
        digest.update(role.encode() + hashlib.file_digest(layout.open(role), "sha256").digest())
    if memo:
        memo.write_text(digest.hexdigest()[:24])
    return digest.hexdigest()[:24]


@contextmanager
def _reading(where: str) -> Iterator[None]:
    """Turn any error of a file parser in the block into a `UsageError` that names the graph."""
    try:
        yield
    except DlexpError:
        raise
    except BadArray as error:
        raise UsageError(f"Cannot read the graph in {where}: {error}.") from None
    except Exception as error:  # zipfile, NumPy, torch and Arrow each raise their own types
        reason = describe(error).splitlines()[0][:200]
        if "Weights only" in reason:
            reason = "it holds other objects than a PyG Data, and dlexp runs no code from files"
        raise UsageError(f"Cannot read the graph in {where}: {reason}") from None


def _build(layout: files.Layout) -> Index:
    where = layout.store.where()
    notes: list[str] = []
    with _reading(where):
        theirs = layout.read(layout, notes)
        if absent := [name for name in ("edge_index", "x") if name not in theirs]:
            raise UsageError(f"{where} has no {absent[0]}. It holds: {', '.join(theirs)}.")
        arrays = {name: _per_node(theirs[name](), name, where) for name in "xy" if name in theirs}
        nodes = len(arrays["x"])
        if arrays["x"].ndim != 2 or not arrays["x"].size or nodes >= 2**31 - 2**24:
            shape = list(arrays["x"].shape)
            raise UsageError(f"x of {where} is {shape}. It must be nodes x features.")
        counts = {"y": len(arrays["y"])} if "y" in arrays else {}
        counts |= {"num_nodes": int(theirs["num_nodes"]().sum())} if "num_nodes" in theirs else {}
        for name, count in counts.items():
            if count != nodes:
                raise UsageError(
                    f"x of {where} has {nodes:,} rows, and {name} has {count:,} nodes."
                )
        for name in filter(re.compile(r"\w+_mask", re.ASCII).fullmatch, theirs):
            if (mask := theirs[name]()).ndim == 1:
                arrays[name] = _seeds(mask, nodes, f"{name} of {where}")
        arrays |= _csr(theirs["edge_index"](), nodes, f"edge_index of {where}")
    return Index(arrays, list(dict.fromkeys(notes)))


def _per_node(array: Array, name: str, where: str) -> Array:
    """Check that `x` or `y` holds numbers, and return it contiguous and in native byte order."""
    if array.dtype.kind not in "biuf" or array.dtype.char == "g" or not array.ndim:
        raise UsageError(f"{name} of {where} must have numbers for each node, not {array.dtype}.")
    return np.ascontiguousarray(array, array.dtype.newbyteorder("="))


def _ids(ids: Array, nodes: int, what: str) -> Array:
    """Check that all values are valid node ids, and return them as int32."""
    if ids.size and ids.dtype.kind not in "iu":
        raise UsageError(f"{what} holds {ids.dtype}, and node ids are integers.")
    for extreme in (ids.min(), ids.max()) if ids.size else ():
        if not 0 <= extreme < nodes:
            raise UsageError(f"{what} names node {extreme}, and x has rows 0 to {nodes - 1}.")
    return np.ascontiguousarray(ids, np.int32)


def _seeds(mask: Array, nodes: int, what: str) -> Array:
    """Return the ids that a mask selects. The mask has a flag for each node, or lists ids."""
    if len(mask) == nodes and np.isin(mask, (0, 1)).all():
        return np.flatnonzero(mask)
    if mask.dtype.kind == "b":
        raise UsageError(f"{what} has {len(mask):,} flags, and x has {nodes:,} rows.")
    return _ids(mask, nodes, what).astype(np.int64)


def _csr(edge_index: Array, nodes: int, what: str) -> dict[str, Array]:
    from dlexp.datasets.graph.kernels import sort_edges

    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise UsageError(f"{what} is {list(edge_index.shape)}. It must be 2 x edges.")
    sources, targets = _ids(edge_index, nodes, what)
    edges = np.empty((len(sources), 2), np.int32 if len(sources) < 2**31 else np.int64)
    indptr, out_degrees = sort_edges(sources, targets, nodes, edges)
    # The nodes with most out-edges are the hottest, because a node is gathered when it is drawn as
    # a source.
    return {"indptr": indptr, "edges": edges, "hottest": np.argsort(-out_degrees, kind="stable")}
