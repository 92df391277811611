"""Give a user's code random numbers that follow from a seed, and leave the trainer's alone.

User code draws from the global generators of Python, NumPy and torch, from generator objects that
it keeps (`objects`), or from those of Albumentations (`albumentations`). dlexp calls it only inside
`drawing`, which gives the same numbers for the same seed in a worker process, in the trainer's main
thread and in any other thread (`threads`). dlexp's own parts use none of these generators.
"""

import hashlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from dlexp.runtime import heartbeat
from dlexp.seeding import albumentations
from dlexp.seeding.objects import Generators

Seeder = Callable[[int], None]
_this_thread = threading.local()
_owner: int | None = None


def derive(*numbers: int) -> int:
    """Return one seed for several numbers, such as the run's seed, the epoch and a sample's id."""
    text = " ".join(map(str, numbers)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=4).digest())


def batch_seed(seed: int, epoch: int, ids: Iterable[int]) -> int:
    """Return the seed for code that gets a whole batch. It differs from each sample's own seed."""
    return derive(seed, epoch, -1, *ids)


def seed_globals(seed: int) -> None:
    """Seed Python's and NumPy's global generators, and torch's for the CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    (sys.modules.get("torch") or import_module("torch")).default_generator.manual_seed(seed)


def own_globals() -> None:
    """Declare that this process is a worker that runs user code in one thread at a time.

    `drawing` then seeds the global generators directly, and does not restore them.
    """
    global _owner
    _owner = os.getpid()


@contextmanager
def drawing(seed: int, objects: Generators | None = None) -> Iterator[None]:
    """Make the user code that this thread runs in the block draw the numbers of `seed`.

    The outermost block sets the thread's generators up, and gives the program its own back. An
    inner block only seeds them again, which is far cheaper.

    Args:
        seed: Usually the result of `derive`.
        objects: The generator objects that the code keeps. Only the outermost block takes them.

    Example:
        with drawing(derive(seed, epoch, sample)):
            value = transform(image)
    """
    if getattr(_this_thread, "seeder", None) is not None:
        reseed(seed)
        yield
        return
    with _generators_of_this_thread() as seeder, objects.borrowed() if objects else nullcontext():
        _this_thread.seeder, _this_thread.objects = seeder, objects
        try:
            reseed(seed)
            yield
        finally:
            _this_thread.seeder = _this_thread.objects = None
            albumentations.end_sample()


def reseed(seed: int) -> None:
    """Start the next sample's numbers. Call this only inside a `drawing` block."""
    _this_thread.seeder(seed)
    if _this_thread.objects:
        _this_thread.objects.seed(seed)
    albumentations.begin_sample(seed)
    _seed_opencv(seed)
    heartbeat.beat()  # the previous sample is done, which is progress


def _seed_opencv(seed: int) -> None:
    """Seed OpenCV's generator, unless this is a thread of the trainer.

    OpenCV has one generator for each thread, and no way to save its state and restore it.
    """
    set_seed = getattr(sys.modules.get("cv2"), "setRNGSeed", None)
    if set_seed is None:
        return
    if _owner == os.getpid() or threading.current_thread().name.startswith("dlexp-"):
        set_seed(seed % 2**31)


def _generators_of_this_thread() -> AbstractContextManager[Seeder]:
    if _owner == os.getpid():
        return nullcontext(seed_globals)
    if threading.current_thread() is threading.main_thread():
        return _borrowed_globals()
    from dlexp.seeding.threads import private_generators  # that module imports torch

    return private_generators()


@contextmanager
def _borrowed_globals() -> Iterator[Seeder]:
    torch = import_module("torch")
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield seed_globals
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, and then give the program its own states back."""
    with _borrowed_globals():
        seed_globals(seed)
        yield


def global_states() -> dict[str, Any]:
    """Return each generator's state by its library's name, in a form that can be compared."""
    _, keys, *position = np.random.get_state()
    return {
        "Python": random.getstate(),
        "NumPy": (np.asarray(keys).tobytes(), position),
        "torch": import_module("torch").get_rng_state().numpy().tobytes(),
    }
