import io
import json
import tarfile
from pathlib import Path

import numpy as np
import torch

import dlexp
from tests.support import noise

COUNT = 21
PICTURES = ["dataset.resize=12", "dataset.crop=8"]


def rows(*words, dataset="records", **options):
    """An epoch, sample by sample."""
    with dlexp.batches([f"dataset={dataset}", "loader=pipeline", *words], **options) as batches:
        return flat(batches)


def flat(batches):
    return [
        {name: column[n] for name, column in batch.items()}
        for batch in batches
        for n in range(len(batch["id"]))
    ]


def encoded(write):
    write(file := io.BytesIO())
    return file.getvalue()


def jpeg(n, **options):
    return encoded(lambda file: noise(20 + n, 16, n).save(file, "JPEG", **options))


def flac(n, rate=8000, channels=2):
    import soundfile

    sound = np.random.default_rng(n).uniform(-1, 1, (400 + 10 * n, channels))
    return encoded(lambda file: soundfile.write(file, sound, rate, format="FLAC"))


def mp4(n, frames=6):
    from dlexp.demo.records import SyntheticVideos

    return SyntheticVideos(count=1, samples=1, frames=frames, width=32, height=16).members(n)["mp4"]


def members(n):
    return {
        "cls": str(n % 3).encode(),
        "flac": flac(n),
        "jpg": jpeg(n),
        "json": json.dumps({"n": n}).encode(),
        "mp4": mp4(n),
        "pickle": b"never loaded",
        "seg.npy": encoded(lambda file: np.save(file, np.full((2, 3), n, ">i2"))),
        "txt": f"caption {n} ü".encode(),
    }


def write_tar(path, named):
    with tarfile.open(path, "w") as archive:
        for name, data in named.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def write_files(folder, named):
    Path(folder).mkdir(exist_ok=True)
    for name, data in named.items():
        Path(folder, name).write_bytes(data)


def as_torchvision(image):
    from torchvision import transforms

    steps = [transforms.Resize(12), transforms.CenterCrop(8), transforms.ToTensor()]
    steps.append(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    return transforms.Compose(steps)(image.convert("RGB"))


def same(ours, theirs):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if isinstance(ours, torch.Tensor):
        return np.array_equal(ours.numpy(), np.asarray(theirs))
    return ours == theirs
