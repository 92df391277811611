"""`dataset=records` and `dataset=tokens` on `loader=pipeline`, against each format's usual loader.

They take turns, each in a fresh process, and the second epoch counts. A peer has its best number of
workers in each round. The part `memory` gives the peak for tenfold data.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import dlexp
from dlexp.cli import main as command
from dlexp.demo.servers import Servers, real

PEERS = Path(__file__).with_name("record_peers.py").absolute()
TRAIN = "dataset.recipe=train"
TOKENISED = "dataset.fields.tokens=text:tokens dataset.tokenizer=tokenizer.json"
RACES = {
    "datasets": (f"dataset=hf_images {TRAIN}", [2]),
    "litdata": (f"dataset=hf_images {TRAIN}", [2]),
    "webdataset": (f"dataset=captions {TRAIN}", [2]),
    "memmap": ("dataset=tokens", [0, 2]),
    "tokenizers": (f"dataset=text dataset.synthetic.samples=500 {TOKENISED}", [0, 2]),
    "soundfile": ("dataset=speech", [2]),
    "pyav": (f"dataset=video loader.batch_size=8 {TRAIN}", [2]),
}


def ours(*words: str) -> dlexp.Result:
    common = ["loader=pipeline", "sampler=shuffle", "epochs=2", "tracking.enabled=false"]
    result = dlexp.run([*common, *" ".join(words).split()])
    if result.status != "ok":
        sys.exit(result.error)
    return result


def race(name: str, words: str, counts: list[int], rounds: int, place: str = "") -> None:
    turns = []
    for _ in range(rounds):
        result, theirs = ours(words), []
        for count in counts:
            script = [sys.executable, PEERS, name, place or result.data.location, str(count)]
            done = subprocess.run(script, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            theirs.append(float(done.stdout.split()[-1]))
        turns.append((result.summary.samples_per_s, max(theirs)))
    ratios, rates = [a / b for a, b in turns], [median(side) for side in zip(*turns, strict=True)]
    spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {name} | {rates[0]:,.0f} | {rates[1]:,.0f} | {spread} |", flush=True)


def from_minio(rounds: int) -> None:
    with Servers() as servers:
        settings, samples = servers.get(real.minio).settings, 8192
        words = ["dataset=tokens", "storage=s3", "dataset.path=s3://bench/tokens"]
        words += [f"storage.{key}={value}" for key, value in settings.items() if value]
        words += ["dataset.synthetic.count=1", f"dataset.synthetic.tokens={2048 * samples + 1}"]
        command(["generate", *words])
        client = {"endpoint_url": settings["endpoint"], "region_name": "us-east-1"}
        client["aws_access_key_id"] = settings["access_key"]
        client["aws_secret_access_key"] = settings["secret_key"]
        about = {"client": client, "key": "tokens/tokens_000000.bin", "samples": samples}
        race("ranges", " ".join([*words, "storage.delay_ms=20"]), [32], rounds, json.dumps(about))


def memory() -> None:
    sizes = {"captions": "samples=250", "hf_images": "samples=250", "text": "samples=5000"}
    for name, size in (sizes | {"tokens": "tokens=10000000"}).items():
        words = f"dataset={name} dataset.synthetic.{size} dataset.synthetic.count="
        peaks = [ours(f"{words}{count}").summary.peak_memory_bytes / 1e6 for count in (3, 30)]
        print(f"{name}: {peaks[0]:.0f} MB, and {peaks[1]:.0f} MB for tenfold data", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*RACES, "ranges", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in args.parts:
            if part == "tokenizers":
                from tokenizers import Tokenizer

                Tokenizer.from_pretrained("openai-community/gpt2").save("tokenizer.json")
            if part == "memory":
                memory()
            elif part == "ranges":
                from_minio(args.rounds)
            else:
                race(part, *RACES[part], args.rounds)


if __name__ == "__main__":
    main()
