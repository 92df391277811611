"""Seed the global random generators that users' own code draws from: Python's, NumPy's, torch's.

dlexp's own parts use none of them.
"""

import hashlib
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np


def derive(*numbers: int) -> int:
    """One seed from several numbers, such as the run's seed, the epoch and a sample's id."""
    text = " ".join(map(str, numbers)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=4).digest())


def seed_globals(seed: int) -> None:
    """Of torch's generators, only the CPU's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    import_module("torch").default_generator.manual_seed(seed)


_owner: int | None = None


def own_globals() -> None:
    """Declare that this process runs a user's code in one thread at a time, and nothing else."""
    global _owner
    _owner = os.getpid()


def owns_globals() -> bool:
    """Whether the global generators may be seeded for each sample, and left so."""
    return _owner == os.getpid()


_this_thread = threading.local()


@contextmanager
def reseeding_with(seed: Callable[[int], object]) -> Iterator[None]:
    """For a block in which this thread has generators to itself, which `seed` seeds."""
    outer, _this_thread.seed = getattr(_this_thread, "seed", None), seed
    try:
        yield
    finally:
        _this_thread.seed = outer


def reseed(seed: int) -> None:
    """Seed the generators that this thread has to itself, if it has any."""
    if owns_globals():
        seed_globals(seed)
    elif own := getattr(_this_thread, "seed", None):
        own(seed)


def global_states() -> dict[str, Any]:
    """Each generator's state by its library's name, in a form that can be compared."""
    _, keys, *position = np.random.get_state()
    return {
        "Python": random.getstate(),
        "NumPy": (np.asarray(keys).tobytes(), position),
        "torch": import_module("torch").get_rng_state().numpy().tobytes(),
    }


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed them for the block, and then give the program its own states back."""
    torch = import_module("torch")
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    seed_globals(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
