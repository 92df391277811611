"""Compare this checkout's throughput with another's, such as the last release's.

    git worktree add ../released COMMIT
    python benchmarks/against_checkout.py ../released

Each checkout runs `dlexp.batches` in a process of its own, on the same synthetic data. The two take
turns of about a second, in alternating order, so that the machine's noise reaches both alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

PIPELINE, SHUFFLED = "loader=pipeline", "loader=pipeline sampler=shuffle"
IMAGES = "dataset=images dataset.synthetic.count=1000"
FEW_IMAGES = f"{IMAGES} dataset.limit=384"
TABLE = "dataset=parquet dataset.synthetic.count=4"
CASES = {
    "images, DataLoader": f"{FEW_IMAGES} loader=torch",
    "images, DataLoader and turbo": f"{IMAGES} loader=torch dataset.decoder=turbo",
    "images, evaluation": f"{IMAGES} {PIPELINE}",
    "images, training": f"{IMAGES} {SHUFFLED} dataset.recipe=train",
    "images, compiled transform": f"{IMAGES} {SHUFFLED} TRANSFORM=plain",
    "images, transform with a lambda": f"{IMAGES} {SHUFFLED} TRANSFORM=lambda",
    "images, decoded cache": f"{IMAGES} {PIPELINE} loader.decoded_cache=memory",
    "images, 20 ms for each read": f"{IMAGES} {PIPELINE} storage.delay_ms=20",
    "images on MinIO": f"{IMAGES} {PIPELINE} storage=s3",
    "shards": f"dataset=shards dataset.synthetic.count=4 {SHUFFLED} dataset.recipe=train",
    "tiny files": f"dataset=files dataset.synthetic.size_kb=0.01 {PIPELINE} loader.batch_size=1",
    "volumes": f"dataset=volumes dataset.synthetic.count=6 {PIPELINE}",
    "Parquet": f"{TABLE} {PIPELINE}",
    "Parquet, shuffled": f"{TABLE} {SHUFFLED}",
    "Parquet, batches of 64": f"{TABLE} dataset.limit=262144 {PIPELINE} loader.batch_size=64",
    "tokens": f"dataset=tokens dataset.synthetic.count=1 {SHUFFLED}",
    "JSON lines": f"dataset=text {SHUFFLED}",
    "Hugging Face's images": f"dataset=hf_images dataset.synthetic.count=1 {SHUFFLED}",
    "captions": f"dataset=captions dataset.synthetic.count=4 {SHUFFLED} dataset.recipe=train",
    "speech": f"dataset=speech dataset.synthetic.count=2 {SHUFFLED}",
    "video": f"dataset=video dataset.synthetic.count=1 {SHUFFLED} loader.batch_size=8",
    "graph": f"dataset=graph {PIPELINE}",
}
TURN_S = 0.7


def transform_of(kind: str):
    from torchvision import transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    if kind == "lambda":
        steps.append(transforms.Lambda(lambda picture: picture.rotate(90)))
    return transforms.Compose([*steps, transforms.ToTensor()])


def turn(batches) -> float:
    """Return the samples a second over whole epochs, so that nothing is read ahead unclocked."""
    samples, start = 0, time.perf_counter()
    while time.perf_counter() - start < TURN_S:
        samples += sum(len(batch["id"]) for batch in batches)
    return samples / (time.perf_counter() - start)


def serve() -> None:
    """Answer each line of input with one turn's rate. A line that has words opens a new case."""
    import dlexp

    with ExitStack() as stack:
        for line in sys.stdin:
            if line.strip():
                stack.close()
                words, _, kind = line.strip().partition(" TRANSFORM=")
                transform = transform_of(kind) if kind else None
                batches = stack.enter_context(dlexp.batches(words.split(), transform=transform))
            print(json.dumps(turn(batches)), flush=True)


def ask(server: subprocess.Popen, words: str = "") -> float:
    print(words, file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with ExitStack() as stack:
        theirs, ours = (
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "--serve"],
                    env=os.environ | {"PYTHONPATH": str(checkout.absolute())},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for checkout in (args.other, Path(__file__).parents[1])
        )
        print("| Case | samples/s | Ratio to the other checkout |\n|---|---|---|")
        for name in args.cases:
            for server in (theirs, ours):  # the first turn only warms up
                ask(server, CASES[name])
            rates = {ours: [], theirs: []}
            for number in range(args.rounds):
                for server in (ours, theirs) if number % 2 else (theirs, ours):
                    rates[server].append(ask(server))
            ratios = [a / b for a, b in zip(rates[ours], rates[theirs], strict=True)]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {statistics.median(rates[ours]):,.0f} | {spread} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        main()
