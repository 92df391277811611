"""Seconds from opening to the first batch, at 90% of an epoch of many files: resume.py [COUNT].

The files are links to a few JPEGs. Each figure comes from a fresh process, after its imports.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import dlexp

CLASSES = 1000


def write_files(root: Path, count: int) -> None:
    for label in range(CLASSES):
        (folder := root / f"n{label:08d}").mkdir(parents=True)
        Image.effect_noise((500, 375), 40).convert("RGB").save(first := folder / "0.JPEG")
        for number in range(1, count // CLASSES):
            os.link(first, folder / f"n{label:08d}_{number}.JPEG")


def resume(path: str, manifest: str) -> float:
    words = ["loader=pipeline", "sampler=shuffle", "dataset.recipe=train"]
    with dlexp.batches([*words, f"dataset.path={path}/n00000000", "dataset.limit=1"]) as warm:
        next(iter(warm))  # imports, and loads the kernels
    saved = Path(path).with_name("state.json")
    start = time.perf_counter()
    with dlexp.batches([*words, f"dataset.path={path}", f"dataset.manifest={manifest}"]) as batches:
        batches.load_state_dict(json.loads(saved.read_text()) if saved.exists() else {})
        next(iter(batches))
        seconds = time.perf_counter() - start
        state = json.loads(batches.state_dict()["dlexp"])
        state["legs"][0]["steps"] = len(batches) * 9 // 10  # as if it had trained that far
        saved.write_text(json.dumps({"dlexp": json.dumps(state)}))
    return seconds


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_files(root := Path(folder, "train"), count)
        kept = f"{folder}/manifest"
        for name, manifest in [("writing it", kept), ("none", "null"), *[("mapped", kept)] * 5]:
            child = [sys.executable, __file__, str(root), manifest]
            print(f"manifest {name}: {float(subprocess.check_output(child)):.2f} s")
        print(f"its size: {os.path.getsize(kept) / 1e6:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(resume(*sys.argv[1:]))
    else:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_300_000)
