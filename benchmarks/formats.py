"""Volumes, Parquet and file lists on `loader=pipeline`, against what they are judged by.

The bare scripts are the functions below. Each runs in a fresh process, taking turns with dlexp.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import dlexp

EPOCHS = 11


def later_rate(epoch) -> float:
    """Samples a second over all epochs but the first."""
    epoch()
    start = time.perf_counter()
    return sum(epoch() for _ in range(EPOCHS - 1)) / (time.perf_counter() - start)


class Pairs:
    def __init__(self, folder: str) -> None:
        self.images = sorted(map(str, Path(folder).glob("*_x.npy")))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, n: int):
        import numpy as np

        return np.load(self.images[n]), np.load(self.images[n].replace("_x.npy", "_y.npy"))


def dataloader_over_numpy_load(folder: str) -> float:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        Pairs(folder), num_workers=2, persistent_workers=True, multiprocessing_context="fork"
    )
    return later_rate(lambda: sum(1 for _ in loader))


def pyarrow_from_files(folder: str) -> float:
    return pyarrow_from_memory(folder, in_memory=False)


def pyarrow_from_memory(folder: str, in_memory: bool = True) -> float:
    """A row group for each of two threads, with parsed footers. It makes no batches."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = [
        (pa.py_buffer(f.read_bytes()) if in_memory else f, pq.read_metadata(f))
        for f in Path(folder).glob("*.parquet")
    ]
    groups = [(*file, n) for file in files for n in range(file[1].num_row_groups)]

    def decode(group) -> int:
        source = pa.BufferReader(group[0]) if in_memory else group[0]
        file = pq.ParquetFile(source, metadata=group[1], pre_buffer=False)
        return file.read_row_group(group[2], use_threads=False).num_rows

    with ThreadPoolExecutor(2) as pool:
        return later_rate(lambda: sum(pool.map(decode, groups)))


def pipeline_touching_every_column(folder: str) -> float:
    """A run takes no column out of its batches. A trainer does."""
    words = ["dataset=parquet", f"dataset.path={folder}", "loader=pipeline", "loader.workers=2"]
    with dlexp.batches(words) as batches:
        return later_rate(lambda: sum(len([*b["columns"].values()][-1]) for b in batches))


def index_a_list(path: str) -> tuple[float, float]:
    from dlexp.formats.lists import index_list

    start = time.perf_counter()
    index_list(path, "auto", "/data")
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def fresh(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def ours(*overrides: str) -> dlexp.Result:
    common = ["loader=pipeline", "loader.workers=2", f"epochs={EPOCHS}", "tracking.enabled=false"]
    with tempfile.TemporaryDirectory() as folder:
        result = dlexp.run([*common, *overrides, f"hydra.run.dir={folder}"])
    if result.status != "ok":
        sys.exit(result.error)
    return result


def race(dataset: str, rounds: int, *others) -> None:
    folder = ours(f"dataset={dataset}", "epochs=1").data.location
    turns = [
        [ours(f"dataset={dataset}").summary.samples_per_s, *(fresh(f, folder) for f in others)]
        for _ in range(rounds)
    ]
    mine, *theirs = zip(*turns, strict=True)
    print(f"{dataset}: {statistics.median(mine):,.1f} samples/s")
    for other, rates in zip(others, theirs, strict=True):
        ratios = [a / b for a, b in zip(mine, rates, strict=True)]
        print(
            f"  {other.__name__}: {statistics.median(rates):,.1f}; ours is "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def memory() -> None:
    for count in (4, 40):
        summary = ours("dataset=parquet", f"dataset.synthetic.count={count}", "epochs=2").summary
        print(f"parquet, {count} files: peak {summary.peak_memory_bytes / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        names = (f"n{n % 1000:08d}/n{n % 1000:08d}_{n:07d}.JPEG" for n in range(5_000_000))
        with open(path := f"{folder}/list.csv", "w") as file:
            file.writelines(f"{name},7\n" for name in names)
        print(
            "a list of 5 million: indexed in {:.1f} s and {:.0f} MB".format(
                *fresh(index_a_list, path)
            )
        )
        for n in range(2000):
            file = Path(folder, f"n{n % 1000:08d}/n{n % 1000:08d}_{n:07d}.JPEG")
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(b"1")
        words = [
            "dataset=files",
            f"dataset.path={folder}",
            f"dataset.list={path}",
            "dataset.limit=2000",
        ]
        for loader in ("pipeline", "torch"):
            for workers in (2, 8):
                summary = ours(*words, f"loader={loader}", f"loader.workers={workers}").summary
                print(
                    f"  {loader}, {workers} workers: peak {summary.peak_memory_bytes / 1e6:.0f} MB"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["volumes", "parquet", "memory"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if "volumes" in args.parts:
        race("volumes", args.rounds, dataloader_over_numpy_load)
    if "parquet" in args.parts:
        others = (pyarrow_from_memory, pyarrow_from_files, pipeline_touching_every_column)
        race("parquet", args.rounds, *others)
    if "memory" in args.parts:
        memory()


if __name__ == "__main__":
    main()
