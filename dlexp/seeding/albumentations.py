"""Make Albumentations draw each sample's numbers from that sample's seed.

Each of its transforms owns two generators, `py_random` and `random_generator`, which global seeds
do not reach. Users keep their transforms in attributes, closures and globals, or build them for
each sample, so no search would find them all. Instead, those two attributes become descriptors on
the library's base classes. While a thread loads a sample they give that sample's generators, and
at all other times the object's own, which therefore never move.
"""

import random
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dlexp.runtime import process_state

_BASES = {
    "albumentations.core.composition": "BaseCompose",
    "albumentations.core.transforms_interface": "BasicTransform",
}
_MAKERS: dict[str, Callable[[str], Any]] = {
    "py_random": random.Random,
    "random_generator": lambda key: np.random.default_rng(int.from_bytes(key.encode())),
}
_this_thread = threading.local()
_lock = threading.Lock()


@dataclass
class _Sample:
    seed: int
    generators: dict[tuple[str, Any], Any] = field(default_factory=dict)
    """Keyed by the attribute's name and the transform. Transforms without a seed share None."""


class _SampleGenerator:
    """The descriptor that replaces one of the two attributes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, transform: Any, owner: Any = None) -> Any:
        if transform is None:
            return self
        sample: _Sample | None = getattr(_this_thread, "sample", None)
        if sample is None:
            try:
                return vars(transform)[self._name]
            except KeyError:
                raise AttributeError(self._name) from None
        # The library promises that transforms with equal seeds draw alike, and users rely on that
        # for pairs of images. So a transform with a seed gets a generator to itself.
        own_seed = vars(transform).get("seed")
        key = self._name, None if own_seed is None else _Identity(transform)
        if key not in sample.generators:
            sample.generators[key] = _MAKERS[self._name](f"{sample.seed} {own_seed}")
        return sample.generators[key]

    def __set__(self, transform: Any, generator: Any) -> None:
        vars(transform)[self._name] = generator
        sample: _Sample | None = getattr(_this_thread, "sample", None)
        if sample is not None and vars(transform).get("seed") is not None:
            # The user's code has seeded the transform for this sample, and that seed wins.
            sample.generators[self._name, _Identity(transform)] = generator


class _Identity:
    """A dict key that compares by identity, and keeps its object's `id` from being reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def begin_sample(seed: int) -> None:
    """Make this thread's transforms draw from `seed`, if the program uses Albumentations."""
    if "albumentations" not in sys.modules:
        return
    for module, class_name in _BASES.items():
        base = getattr(sys.modules.get(module), class_name, None)
        if base is not None and not _MAKERS.keys() <= vars(base).keys():
            _install(base)
    _this_thread.sample = _Sample(seed)


def owns(kind: type, attribute: str) -> bool:
    """Return whether the attribute is a generator of Albumentations, which this module seeds."""
    return attribute in _MAKERS and hasattr(kind, "set_random_seed")


def end_sample() -> None:
    """Give this thread's transforms their own generators back."""
    _this_thread.sample = None


def _install(base: type) -> None:
    with _lock:
        for name in _MAKERS.keys() - vars(base).keys():
            setattr(base, name, _SampleGenerator(name))
            process_state.undo_later(partial(delattr, base, name))
