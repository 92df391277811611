"""Every loader on the same warm images, taking turns. Ratios are taken within a round.

A peer runs with 2 workers and with 3, and its faster setting counts.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import simplejpeg

import dlexp
from dlexp.processes import forkserver

PEERS = {
    "Pillow DataLoader": "loader=torch duration_s=3",
    "torchvision decoder": "loader=torch duration_s=3 dataset.decoder=torchvision",
    "DALI": "loader=dali",
    "SPDL": "loader=spdl duration_s=3",
    "Ray Data": "loader=ray dataset.decoder=torchvision",
}
RACES = {
    "eval": ("", PEERS),
    "train": ("dataset.recipe=train", PEERS),
    "shards": ("dataset=shards storage=s3", {"WebDataset": "loader=webdataset"}),
}


def run(*words: str) -> dlexp.Result:
    with tempfile.TemporaryDirectory() as folder:
        common = ["epochs=2", "tracking.enabled=false", f"hydra.run.dir={folder}"]
        result = dlexp.run([*common, *" ".join(words).split()])
    print(*words, result.summary.samples_per_s, file=sys.stderr, flush=True)
    return result if result.status == "ok" else sys.exit(result.error)


def decoding_alone(folder: str) -> float:
    """libjpeg-turbo on two threads, from memory into reused buffers."""
    files = [path.read_bytes() for path in Path(folder).glob("*/*")]

    def half(first: int) -> None:
        buffer = bytearray(20_000_000)
        for data in files[first::2]:
            simplejpeg.decode_jpeg(data, buffer=buffer)

    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(half, (0, 1)))
    return len(files) / (time.perf_counter() - start)


def race(name: str, rounds: int) -> None:
    words, peers = RACES[name]
    best = {}
    rates: dict[str, list[float]] = {peer: [] for peer in ("pipeline", *peers)}
    for _ in range(rounds):
        ours = run(words, "loader=pipeline loader.workers=2")
        rates["pipeline"].append(ours.summary.samples_per_s)
        if name == "eval":
            rates.setdefault("JPEG decoding alone", []).append(decoding_alone(ours.data.location))
        for peer, own in peers.items():
            tried = {
                count: run(words, own, f"loader.workers={count}").summary.samples_per_s
                for count in best.get(peer, (2, 3))
            }
            best[peer] = [max(tried, key=tried.get)]
            rates[peer].append(max(tried.values()))
    for peer, found in rates.items():
        ratios = [a / b for a, b in zip(rates["pipeline"], found, strict=True)]
        print(
            f"{name}: {peer} {best.get(peer, '')}: {statistics.median(found):,.0f}/s; pipeline is "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def pixels() -> None:
    """Grey levels from the Pillow recipe, over 200 images."""

    def crops(loader: str):
        words = ["dataset.limit=200", "loader.batch_size=200", "dataset.dtype=uint8"]
        with dlexp.batches([*words, *loader.split()]) as batches:
            return next(iter(batches))["image"].float()

    reference = crops("loader=torch loader.workers=0")
    for loader in ("pipeline", "dali", "spdl"):
        gaps = (crops(f"loader={loader}") - reference).abs()
        print(f"pixels: {loader}: mean {gaps.mean():.2f}, most {gaps.max():.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=[*RACES, "pixels"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with forkserver.kept():
        for name in args.races:
            pixels() if name == "pixels" else race(name, args.rounds)
