"""Sampling and gathering on quarter-scale products, with 2 threads. Run it in `make peers`."""

import statistics
import sys
import tempfile
import time

import numpy as np
import torch

import dlexp

COMMON = ["dataset=ogbn_products", "loader=pipeline", "loader.workers=2"]


def ours(*words: str):
    with tempfile.TemporaryDirectory() as folder:
        result = dlexp.run([*COMMON, *words, "tracking.enabled=false", f"hydra.run.dir={folder}"])
    return result if result.status == "ok" else sys.exit(result.error)


def sampling(*words: str) -> float:
    short = ["dataset.limit=16384"] if "sampler=neighbor" not in words else []
    return ours("dataset.features=none", *words, *short).summary.edges_per_s / 1e6


def gathering(way: str) -> float:
    """Bare torch on 2 threads, or dlexp's gather on 2 threads, over the same batches."""
    from concurrent.futures import ThreadPoolExecutor

    from dlexp.datasets.graph.features import host_gather
    from dlexp.runtime.memory import BufferPool, page_aligned

    gather, pool = host_gather(X.numpy(), None), BufferPool(page_aligned, 4)
    call = {
        "x[n_id]": lambda n_id: X[n_id].shape,
        "index_select": lambda n_id: torch.index_select(X, 0, n_id, out=OUT[: len(n_id)]).shape,
        "host": lambda n_id: gather(n_id, pool.take)[0].shape,
    }[way]
    with ThreadPoolExecutor(2 if way == "host" else 1) as threads:
        list(threads.map(call, N_IDS[:4]))
        start = time.perf_counter()
        size = sum(4 * rows * width for rows, width in threads.map(call, N_IDS))
    return size / (time.perf_counter() - start) / 1e9


def race(unit: str, measure, *entries: str) -> None:
    rounds = [[measure(*entry.split()) for entry in entries] for _ in range(5)]
    for entry, rates in zip(entries, zip(*rounds, strict=True), strict=True):
        ratios = [turn[0] / rate for turn, rate in zip(rounds, rates, strict=True)]
        print(
            f"{entry}: {statistics.median(rates):.1f} {unit}; the first is "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    torch.set_num_threads(2)
    X = torch.from_numpy(np.load(f"{ours('epochs=1').data.location}/graph.npz")["x"])
    with dlexp.batches([*COMMON, "dataset.features=none", "dataset.limit=16384"]) as batches:
        N_IDS = [batch["n_id"].clone() for batch in batches]
    OUT = torch.zeros_like(X)
    race("GB/s", gathering, "host", "index_select", "x[n_id]")
    for frontier in ("new", "all"):
        samplers = [f"sampler={name} sampler.frontier={frontier}" for name in ("neighbor", "pyg")]
        race("M edges/s", sampling, *samplers)
