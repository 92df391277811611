"""Store training states and manifests, with the dlexp that is on PYTHONPATH.

    python tests/release/make_states.py tests/release/COMMIT

training.tar.xz gets the data and its manifests. training.json gets the states, each with the
batches that the release gave after it. test_states.py checks that today's code gives the same.

No case has random draws in a user's own code, since those may change between releases.
"""

import io
import json
import os
import sys
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import training_data
from digests import described, following
from relocating import ROOT, relocated

import dlexp

FILE_TIME = 1_700_000_000
"""A manifest holds its files' times. They all get this one, which the archive keeps."""

COMMON = ["loader=pipeline", "loader.workers=1", "loader.batch_size=4", "sampler=shuffle", "seed=3"]
TRAIN = ["dataset.recipe=train", "dataset.dtype=uint8", "dataset.resize=8", "dataset.crop=8"]
IMAGES = ["dataset=images", "dataset.path=images", *TRAIN]
SHARDS = ["dataset=shards", "dataset.path=shards", *TRAIN]
TABLE = ["dataset=parquet", "dataset.path=table"]
TOKENS = ["dataset=tokens", "dataset.path=tokens", "dataset.seq_len=8"]
RECORDS = ["dataset=records", *TRAIN]
PHOTOS = [*RECORDS, "+dataset.fields.image=image:image", "+dataset.fields.label=label"]
TORCH = ["loader=torch", "loader.workers=0"]
OWN = ["dataset=custom", "dataset.factory._target_=stored_dataset.Squares"]
OWN += ["dataset.factory.count=30", *TORCH]
ELASTIC = ["sampler.elastic=true", "sampler.lanes=4"]

WITH_MANIFEST = {
    "images": IMAGES,
    "shards": [*SHARDS, "sampler.window=10"],
    "packed shards": ["dataset=shards", "dataset.path=packed", *TRAIN],
    "parquet": [*TABLE, "sampler.window=16"],
    "tokens": TOKENS,
    "records in loose files": [*RECORDS, "dataset.path=loose"],
    "records in tars": [*RECORDS, "dataset.path=captions", "sampler.window=10"],
    "records in jsonl": [*RECORDS, "dataset.path=jsonl", "sampler.window=10"],
    "records in gzipped jsonl": [*RECORDS, "dataset.path=jsonl_gz", "sampler.window=10"],
    "records in parquet pages": [*PHOTOS, "dataset.path=pages", "sampler.window=10"],
    "records in row groups": [*PHOTOS, "dataset.path=row_groups"],
    "files": ["dataset=files", "dataset.path=loose", "dataset.limit=24"],
}
ON_ONE_RANK = {
    "images on loader=torch": [*IMAGES, *TORCH],
    "images in sequence": [*IMAGES, "sampler=sequential", "loader.batch_size=5"],
    "a random subset": [*IMAGES, "dataset.limit=22", "dataset.subset=random"],
    "balanced classes": [*IMAGES, "sampler=weighted"],
    "weights from a file": [*TOKENS, "sampler=weighted", "sampler.weights=weights.npy"],
    "skipped samples": ["dataset=images", "dataset.path=bad_images", *TRAIN, "on_error=skip"],
    "volumes": [
        *("dataset=volumes", "dataset.path=volumes", "loader.batch_size=2"),
        *("dataset.crop=4", "dataset.random_crop=true"),
    ],
    "own Dataset": OWN,
    "own Dataset, balanced": [*OWN, "sampler=weighted"],
    "own Dataset as an object": TORCH,
}
ON_SEVERAL_RANKS = {  # the overrides, and then the ranks and the batch size of each stage
    "images on 2 ranks": (IMAGES, [(2, 5), (2, 5)]),
    "parquet on 2 ranks": ([*TABLE, "sampler.window=8"], [(2, 4), (2, 4)]),
    "tokens from 2 ranks to 3, then to 1": (TOKENS, [(2, 4), (3, 2), (1, 4)]),
    "shards from 3 ranks to 2": ([*SHARDS, "sampler.window=6"], [(3, 3), (2, 4)]),
    "elastic shards from 4 ranks to 2": ([*SHARDS, *ELASTIC, "sampler.window=6"], [(4, 2), (2, 4)]),
    "elastic weighted images": ([*IMAGES, "sampler=weighted", *ELASTIC], [(2, 4), (1, 8)]),
}


def without_repeats(overrides):
    """Keep the last value of each key."""
    return list({word.partition("=")[0]: word for word in overrides}.values())


def opened(case, *more, **place):
    objects = {}
    if case["as_object"]:
        from stored_dataset import Squares

        objects["dataset"] = Squares(30)
    return dlexp.batches(without_repeats([*case["overrides"], *more]), **objects, **place)


def take(batches, count):
    for _ in islice(batches, count):
        pass
    return batches.state_dict()


def new_case(name, overrides):
    case = {"overrides": without_repeats([*COMMON, *overrides]), "as_object": "object" in name}
    with opened(case) as batches:
        case["keys"] = sorted(next(iter(batches)))
    return case


def on_one_rank(name, overrides):
    """Save in the middle of epoch 1 and at its end. An uninterrupted run gives what follows."""
    case, states, seen = new_case(name, overrides), [], []
    with opened(case) as batches:
        for _ in range(4):
            seen.append([])
            for batch in batches:
                seen[-1].append(described(batch, case["keys"]))
                if (len(seen), len(seen[-1])) == (2, 3):
                    states.append(batches.state_dict())
            if len(seen) == 2:
                states.append(batches.state_dict())
    case["states"] = [
        {"state": states[0], "epoch": 1, "following": [seen[1][3:] + seen[2][:2]]},
        {"state": states[1], "epoch": 2, "following": [seen[2] + seen[3][:2]]},
    ]
    return case


def on_several_ranks(name, overrides, stages):
    """Take two batches in each stage but the last, which gives what follows on each rank."""
    case, state = new_case(name, overrides), {}
    for world, batch_size in stages[:-1]:
        with opened(case, f"loader.batch_size={batch_size}", rank=0, world_size=world) as batches:
            batches.load_state_dict(state)
            state = take(batches, 2)
    world, batch_size = stages[-1]
    case["overrides"] = without_repeats([*case["overrides"], f"loader.batch_size={batch_size}"])
    ranks = []
    for rank in range(world):
        with opened(case, rank=rank, world_size=world) as batches:
            batches.load_state_dict(state)
            ranks.append(following(batches, case["keys"]))
    case["states"] = [{"state": state, "epoch": 0, "following": ranks}]
    return case


def store():
    training_data.write_all()
    for file in Path().rglob("*"):
        os.utime(file, (FILE_TIME, FILE_TIME))
    cases = {name: on_one_rank(name, o) for name, o in (WITH_MANIFEST | ON_ONE_RANK).items()}
    cases |= {name: on_several_ranks(name, *how) for name, how in ON_SEVERAL_RANKS.items()}
    for name in WITH_MANIFEST:
        cases[name]["manifest"] = f"manifests/{name.replace(' ', '_')}.manifest"
        opened(cases[name], f"dataset.manifest={cases[name]['manifest']}").close()
    return cases


def archive(folder, target):
    with tarfile.open(target, "w:xz") as packed:
        for file in sorted(folder.rglob("*")):
            if not file.is_file() or file.suffix in (".lock", ".pyc"):
                continue
            data = written = file.read_bytes()
            if file.suffix == ".manifest":
                data = relocated(written, folder, ROOT)
                assert relocated(data, ROOT, folder) == written, "Relocating changed something."
            assert bytes(folder) not in data, f"{file} names this machine's folder."
            info = tarfile.TarInfo(str(file.relative_to(folder)))
            info.size, info.mtime = len(data), FILE_TIME
            packed.addfile(info, io.BytesIO(data))


if __name__ == "__main__":
    release = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.path.append(scratch)
        (release / "training.json").write_text(json.dumps(store(), indent=1) + "\n")
        archive(Path.cwd(), release / "training.tar.xz")
