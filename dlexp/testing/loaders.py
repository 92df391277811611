"""Check a `Loader`, on small images that show their id in their pixels and their label."""

import gc
import io
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from dlexp.contracts import Batch, Experiment, Loader
from dlexp.datasets.images import Images
from dlexp.datasets.shards import Shards
from dlexp.devices.cpu import Cpu
from dlexp.errors import IncompatibleOptions, SampleError
from dlexp.formats.tar.packing import as_tar, shard_name
from dlexp.samplers.sequential import Sequential
from dlexp.samplers.shuffle import Shuffle
from dlexp.steps.none import NoStep
from dlexp.storage.posix import Posix
from dlexp.testing.comparing import expect
from dlexp.training import Batches
from dlexp.training.placement import Place

_SAMPLES, _BATCH, _PER_CLASS, _BAD = 50, 8, 10, 20
_EVERY = list(range(_SAMPLES))
Opener = Callable[..., Batches]


def check_loader(loader: Loader) -> None:
    """Check a loader with these options, except that `batch_size` and `drop_last` are replaced.

    The loader gets an image folder and tar shards, in so far as it takes those forms.

    Args:
        loader: The options to check. A broken promise raises `AssertionError`.

    Example:
        check_loader(Pool(workers=2))
    """
    kinds = [
        k for k in (Images, Shards) if "tasks" in loader.forms or k.encoding in loader.encodings
    ]
    expect(kinds, "check_loader needs a loader that takes tasks, or encoded images or shards.")
    threads = set(threading.enumerate())
    for kind in kinds:
        with tempfile.TemporaryDirectory() as good, tempfile.TemporaryDirectory() as bad:
            _write(kind, Path(good), None)
            _write(kind, Path(bad), _BAD)
            _check_epochs(partial(_open, loader, kind, good))
            _check_ranks(partial(_open, loader, kind, good))
            _check_bad_sample(partial(_open, loader, kind, bad))
    deadline = time.monotonic() + 10
    while left := _new_threads(threads):
        expect(time.monotonic() < deadline, f"`close` left threads running: {left}.")
        time.sleep(0.02)


def _new_threads(before: set[threading.Thread]) -> list[str]:
    """Return the names of new threads. Daemons are left out, since libraries keep them for good."""
    return [thread.name for thread in set(threading.enumerate()) - before if not thread.daemon]


def _write(kind: type[Images], folder: Path, bad: int | None) -> None:
    samples = []
    for sample in _EVERY:
        file = io.BytesIO()
        Image.new("RGB", (24 + sample, 20), (4 * sample,) * 3).save(file, "JPEG", quality=100)
        data = b"not an image" if sample == bad else file.getvalue()
        samples.append((sample, f"{sample:03d}.jpg", data, sample // _PER_CLASS))
    if kind is Shards:
        for number, first in enumerate(range(0, _SAMPLES, 13)):
            (folder / shard_name(number)).write_bytes(as_tar(samples[first : first + 13]))
        return
    for _, name, data, label in samples:
        (folder / str(label)).mkdir(exist_ok=True)
        (folder / str(label) / name).write_bytes(data)


def _open(
    loader: Loader,
    kind: type[Images],
    path: str,
    place: tuple[int, int] | None = None,
    shuffle: bool = False,
    drop_last: bool = False,
    **keys: Any,
) -> Batches:
    experiment = Experiment(
        dataset=kind(path=path, dtype="uint8", resize=64, crop=64),
        storage=Posix(),
        loader=loader.model_copy(update={"batch_size": _BATCH, "drop_last": drop_last}),
        device=Cpu(),
        sampler=Shuffle() if shuffle else Sequential(),
        step=NoStep(),
        **keys,
    )
    experiment.check()
    return Batches(lambda ranks: experiment, lambda: Place(*place) if place else None)


def _ids(batches: Iterable[Batch]) -> list[int]:
    """Return the batches' ids, having checked that each came with its own label and pixels."""
    found = []
    for batch in batches:
        ids = batch["id"]
        expect(isinstance(ids, torch.Tensor) and ids.dtype == torch.int64, "`id` must be int64.")
        expect(torch.equal(batch["label"], ids // _PER_CLASS), "A label is another sample's.")
        pixels_match = (batch["image"].flatten(1) == 4 * ids[:, None]).all()
        expect(pixels_match, "An image is another sample's, or was overwritten while it was kept.")
        found += ids.tolist()
    return found


def _check_epochs(opened: Opener) -> None:
    with opened() as batches:
        kept = list(batches)
        sizes = [len(batch["id"]) for batch in kept]
        expect(sizes == [8] * 6 + [2], f"50 samples in batches of 8 came as {sizes}.")
        expect(sorted(_ids(kept)) == _EVERY, "An epoch must have each sample once.")
        expect(not batches.ordered or _ids(kept) == _EVERY, "Batches must follow the tasks' order.")
        next(iter(batches))
        gc.collect(0)
        expect(sorted(_ids(batches)) == _EVERY, "A pass that was left early spoilt the next one.")
        _ids(kept)
    _ids(kept)
    with opened(drop_last=True) as batches:
        sizes = [len(batch["id"]) for batch in batches]
        expect(sizes == [8] * 6, f"With drop_last, 50 samples came as {sizes}.")


def _check_ranks(opened: Opener) -> None:
    epochs: list[list[int]] = [[], []]
    for rank in range(2):
        with opened((rank, 2), shuffle=True) as batches:
            first, second = _ids(batches), _ids(batches)
            batches.set_epoch(0)
            expect(_ids(batches) == first, "The same seed and epoch gave another order.")
        epochs = [epochs[0] + first, epochs[1] + second]
    expect(sorted(epochs[0]) == sorted(epochs[1]) == _EVERY, "Two ranks must split the samples.")
    expect(_EVERY != epochs[0] != epochs[1], "Each shuffled epoch must have a new order.")


def _check_bad_sample(opened: Opener) -> None:
    with opened() as batches:
        try:
            _ids(batches)
        except SampleError:
            pass
        else:
            raise AssertionError("A bad sample must raise SampleError.")
    try:
        batches = opened(on_error="skip")
    except IncompatibleOptions:  # a loader may refuse to skip, if it does so when it is opened
        return
    with batches:
        expect(set(_EVERY) - set(_ids(batches)) == {_BAD}, "Skipping must leave out one sample.")
        skipped = [sample for sample, _ in batches.skipped]
        expect(skipped == [_BAD], "The skipped sample must reach the epoch's tally.")
