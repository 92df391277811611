"""Real transforms on each loader, against a bare DataLoader with the same transform.

Contenders take turns, each in a fresh process with 2 workers. A figure is that of its later epochs
over the same warm files. Ratios are taken within a round. TurboLoader runs if it is installed.
"""

import argparse
import multiprocessing
import statistics
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import photos
import recipes
import timm.data  # noqa: F401  (once, for all the forks)
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import dlexp


class Work(NamedTuple):
    photos: str
    recipe: str
    samples: int
    others: tuple[str, ...] = ()
    batch_size: int = 64
    words: tuple[str, ...] = ()
    epochs: int = 2
    """The pipeline's, after its first."""


WORKS = {
    "crop_and_flip": Work("imagenet", "crop_and_flip", 1536, ("dali", "turboloader")),
    "reference": Work("imagenet", "reference", 1536, ("compiled", "dali")),
    "timm_training": Work("imagenet", "timm_training", 1280, ("compiled",)),
    "timm_evaluation": Work("imagenet", "timm_evaluation", 1280),
    "simclr": Work("imagenet", "simclr", 128, batch_size=16),
    "with_a_lambda": Work("imagenet", "with_a_lambda", 1280),
    "pure_python": Work("imagenet", "pure_python", 512, words=("loader.processes=auto",)),
    "png": Work("png", "reference", 512),
    "webp": Work("webp", "reference", 512),
    "camera": Work("camera", "reference", 48, batch_size=8),
    "cifar": Work("tiny", "cifar", 16_384, ("dali",)),
}


def rate(loader, count, later_epochs: int = 1) -> float:
    sum(map(count, loader))
    start = time.perf_counter()
    samples = sum(sum(map(count, loader)) for _ in range(later_epochs))
    return samples / (time.perf_counter() - start)


def views(transforms, image):
    return [transform(image) for transform in transforms]


def dataloader(work: Work, path: Path, compiled: bool = False) -> float:
    transform = getattr(recipes, work.recipe)()
    folder = ImageFolder(path, partial(views, transform) if type(transform) is list else transform)
    dataset = Subset(folder, range(work.samples))
    dataset = dlexp.compile(dataset) if compiled else dataset
    loader = DataLoader(dataset, work.batch_size, num_workers=2, persistent_workers=True)
    return rate(loader, lambda batch: len(batch[1]))


def pipeline(work: Work, path: Path) -> float:
    words = [f"dataset.path={path}", f"dataset.limit={work.samples}", "loader=pipeline"]
    words += ["loader.workers=2", f"loader.batch_size={work.batch_size}"]
    if work.recipe:
        words.append(f"dataset.transform._target_=recipes.{work.recipe}")
    with dlexp.batches([*words, *work.words]) as batches:
        return rate(batches, lambda batch: len(batch["id"]), work.epochs)


def dali(work: Work, path: Path) -> float:
    """The nearest that DALI has, as its documentation builds it. It does not erase."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug import trivial_augment
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    files, labels = zip(*ImageFolder(path).samples[: work.samples], strict=True)
    augments = work.recipe == "reference"

    @pipeline_def(batch_size=64, num_threads=2, device_id=None, enable_conditionals=augments)
    def graph():
        encoded, label = fn.readers.file(files=files, labels=labels, name="files")
        options = {"mean": [255 * m for m in recipes.MEAN], "std": [255 * s for s in recipes.STD]}
        if work.recipe == "cifar":
            images = fn.decoders.image(encoded, device="cpu", output_type=types.RGB)
            starts = fn.cast(fn.random.uniform(range=(-4, 4), shape=2), dtype=types.INT32)
            images = fn.slice(
                images, start=starts, shape=(32, 32), axes=(0, 1), out_of_bounds_policy="pad"
            )
        else:
            images = fn.decoders.image_random_crop(encoded, device="cpu", output_type=types.RGB)
            images = fn.resize(images, size=(224, 224), interp_type=types.INTERP_LINEAR)
        if augments:
            images = trivial_augment.trivial_augment_wide(images)
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **options), label

    loader = DALIGenericIterator(graph(), ["x", "y"], reader_name="files", auto_reset=True)
    return rate(loader, lambda batch: len(batch[0]["y"]))


def turboloader(work: Work, path: Path) -> float:
    """Its own crop and flip, from the one tar that it reads."""
    import turboloader as library

    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        with tarfile.open(file.name, "w", format=tarfile.USTAR_FORMAT) as tar:
            for n, (name, _) in enumerate(ImageFolder(path).samples[: work.samples]):
                tar.add(name, f"{n:06d}.jpg")
        options = {"image_size": 224, "output_format": "pytorch", "train_aug": True}
        loader = library.DataLoader(
            file.name,
            batch_size=64,
            num_workers=2,
            transform=library.ImageNetNormalize(),
            **options,
        )
        return rate(loader, lambda batch: len(batch[0]))


CONTENDERS = {
    "DataLoader": dataloader,
    "pipeline": pipeline,
    "compiled": partial(dataloader, compiled=True),
    "dali": dali,
    "turboloader": turboloader,
}


def apart(name: str, work: Work, path: Path) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(CONTENDERS[name], work, path).result()


def race(title: str, rounds: int) -> None:
    work = WORKS[title]
    names = ["DataLoader", "pipeline", *work.others]
    if "turboloader" in names and not find_spec("turboloader"):
        print("TurboLoader is not installed, and is left out.", file=sys.stderr)
        names.remove("turboloader")
    path, rates = photos.folder(work.photos), {name: [] for name in names}
    for turn in range(rounds):
        for name in names[:: -1 if turn % 2 else 1]:
            rates[name].append(apart(name, work, path))
    cells = [f"DataLoader {statistics.median(rates['DataLoader']):,.0f}/s"]
    for name in names[1:]:
        ratios = [a / b for a, b in zip(rates[name], rates["DataLoader"], strict=True)]
        cells.append(
            f"{name} {statistics.median(rates[name]):,.0f}/s, {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
    print(f"{title}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=WORKS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for title in args.works:
        race(title, args.rounds)
