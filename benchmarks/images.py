"""dlexp's loaders against bare_dataloader.py, taking turns, on warm ImageNet-like files.

Each figure is over a fresh process's later epochs. Ratios are taken within a round.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dlexp
from dlexp.processes.memory import PeakMemory

CONFIGS = (
    "loader=torch",
    "loader=torch dataset.decoder=turbo",
    "loader=pipeline",
)


def bare(path: str, args: argparse.Namespace) -> tuple[float, int]:
    script = Path(__file__).with_name("bare_dataloader.py")
    options = [f"--{name}={getattr(args, name)}" for name in ("workers", "epochs", "recipe")]
    with subprocess.Popen(
        [sys.executable, script, path, *options], stdout=subprocess.PIPE
    ) as child:
        memory = PeakMemory([child.pid])  # the sampler that dlexp uses on its own runs
        while child.poll() is None:
            memory.sample_if_due()
            time.sleep(0.1)
        later = json.loads(child.communicate()[0])[1:]
    return sum(e["samples"] for e in later) / sum(e["seconds"] for e in later), memory.bytes or 0


def ours(overrides: list[str]) -> dlexp.Result:
    with tempfile.TemporaryDirectory() as folder:
        result = dlexp.run([*overrides, "tracking.enabled=false", f"hydra.run.dir={folder}"])
    if result.status != "ok":
        sys.exit(result.error)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    parser.add_argument("--path", help="an image folder; by default the synthetic one")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--recipe", choices=["eval", "train"], default="eval")
    args = parser.parse_args()

    path = args.path or ours(["epochs=1", "dataset.limit=1"]).data.location
    common = [f"dataset.path={path}", f"loader.workers={args.workers}"]
    common += [f"epochs={args.epochs}", f"dataset.recipe={args.recipe}"]
    figures: dict[str, list[tuple[float, int]]] = {name: [] for name in ("bare", *args.configs)}
    for turn in range(args.rounds):
        for name in list(figures)[:: -1 if turn % 2 else 1]:
            if name == "bare":
                figures[name].append(bare(path, args))
            else:
                summary = ours([*common, *name.split()]).summary
                figures[name].append((summary.samples_per_s, summary.peak_memory_bytes or 0))
            print(f"round {turn}: {name}: {figures[name][-1][0]:.0f} samples/s", file=sys.stderr)

    print("| Config | samples/s | Ratio to bare: median (range) | Peak MB |\n|---|---|---|---|")
    for name, rounds in figures.items():
        rates, peaks = zip(*rounds, strict=True)
        ratios = [rate / base for rate, (base, _) in zip(rates, figures["bare"], strict=True)]
        print(
            f"| {name} | {statistics.median(rates):.0f} | {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) | {statistics.median(peaks) / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
