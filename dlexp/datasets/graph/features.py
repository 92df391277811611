"""The ways to gather a batch's node features, `x[n_id]`, which `dataset.features` selects.

Each way is a `Gather`. It takes the node ids and an allocator, and returns the rows and the number
of cache hits, which is None without a cache.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dlexp.contracts import Allocate
from dlexp.datasets.graph.kernels import collect, locate
from dlexp.errors import UsageError
from dlexp.index import Array, Index
from dlexp.runtime.memory import page_aligned, shared_tensor, typed

if TYPE_CHECKING:
    from dlexp.datasets.graph import Graph

Gather = Callable[[Any, Allocate], tuple[Any, int | None]]


def on_device(options: "Graph", device: str) -> bool:
    """Return whether features are gathered on the device, after the copy, or in the loader."""
    if options.features not in ("cached", "quiver"):
        return False
    if device.startswith("cuda"):
        return True
    if options.features == "quiver" or device != "cpu":
        raise UsageError(f"dataset.features={options.features} needs device=cuda, not {device}.")
    return False


def open_features(options: "Graph", index: Index, device: str) -> Gather | None:
    """Return the gather function that `dataset.features` selects, or None for "none"."""
    x = index.arrays["x"]
    if options.features == "none":
        return None
    if options.features == "index":
        table = shared_tensor(x)
        return lambda n_id, memory: (table[torch.as_tensor(n_id)], None)
    if options.features == "host":
        return host_gather(x, None)
    hot = index.arrays["hottest"][: options.cache_bytes(x.nbytes) // x[0].nbytes]
    if options.features == "quiver":
        return _quiver(options, index, len(hot), device)
    if device == "cpu":
        return host_gather(x, hot)
    from dlexp.datasets.graph.hot_cold import HotCold

    return HotCold(x, hot, device)


def host_gather(x: Array, hot: Array | None) -> Gather:
    """Return a function that gathers rows of `x` on the CPU, into the allocator's memory.

    If `hot` is given, the rows with those ids are copied to a cache, and hits are counted.
    """
    table, slots = x.view(np.uint8), np.full(0 if hot is None else len(x), -1, np.int32)
    cache = table[[] if hot is None else hot]
    if hot is not None:
        slots[hot] = np.arange(len(hot))

    def gather(n_id: Any, memory: Allocate) -> tuple[Array, int | None]:
        addresses, hits = locate(np.asarray(n_id), table, cache, slots)
        out = typed(memory, (len(n_id), x.shape[1]), x.dtype)
        collect(addresses, out.view(np.uint8))
        return out, None if hot is None else hits

    gather(np.zeros(1, np.int64), page_aligned)  # compile the kernels now
    return gather


def _quiver(options: "Graph", index: Index, rows: int, device: str) -> Gather:
    """Return a gather function over Quiver's `Feature`, with a GPU cache of this many rows."""
    import quiver

    x, own = index.arrays["x"], torch.device(device).index
    devices = options.devices or [own]
    if own not in devices or x.dtype != np.float32:
        raise UsageError(f"Quiver needs float32 features, and GPU {own} among dataset.devices.")
    if shared := options.cache_policy == "p2p_clique_replicate":
        quiver.init_p2p(devices)
    # Quiver caches the nodes with the highest degree in a CSR, so it is given one with the
    # out-degrees.
    degrees = torch.bincount(shared_tensor(index.arrays["edges"])[:, 0], minlength=len(x))
    indptr = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
    topology = quiver.CSRTopo(indptr=indptr, indices=degrees.new_zeros(1))
    feature = quiver.Feature(own, devices, rows * x[0].nbytes, options.cache_policy, topology)
    feature.from_cpu_tensor(shared_tensor(x).clone())

    def gather(n_id: Any, memory: Allocate) -> tuple[Any, int | None]:
        # With a peer-to-peer clique, Quiver decides how the cache is shared, so the hits are
        # unknown.
        known = feature.feature_order is not None and not shared
        return feature[n_id], int((feature.feature_order[n_id] < rows).sum()) if known else None

    return gather
