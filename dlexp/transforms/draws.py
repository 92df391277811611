"""The random numbers that steps are planned with."""

import math
import random
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from dlexp.hashing import GOLDEN, scramble


class Draws(Protocol):
    """Each method stands for one call of torch's or NumPy's global generator."""

    @property
    def python(self) -> Any:
        """Stands for the module `random`."""

    def rand(self) -> float: ...

    def between(self, low: float, high: float) -> float: ...

    def exp_between(self, low: float, high: float) -> float:
        """Return e to the power of `between`."""

    def below(self, stop: int) -> int: ...

    def permutation(self, count: int) -> list[int]: ...

    def weighted(self, weights: Sequence[float]) -> int: ...

    def numpy_choice(self, count: int, size: int, weights: Any) -> list[int]:
        """With weights, no number comes twice."""

    def noise(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return normal values."""


def as_float32(probability: float) -> float:
    """What torch makes of a number when it compares a draw with it."""
    return float(np.float32(probability))


class GlobalDraws:
    """Makes the libraries' very calls, so that the generators end up where they would."""

    python = random

    def rand(self) -> float:
        return torch.rand(1).item()

    def between(self, low: float, high: float) -> float:
        return torch.empty(1).uniform_(low, high).item()

    def exp_between(self, low: float, high: float) -> float:
        return torch.empty(1).uniform_(low, high).exp().item()

    def below(self, stop: int) -> int:
        return int(torch.randint(stop, ()))

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count).tolist()

    def weighted(self, weights: Sequence[float]) -> int:
        return int(torch.multinomial(torch.tensor(weights), 1))

    def numpy_choice(self, count: int, size: int, weights: Any) -> list[int]:
        chosen: list[int] = np.random.choice(count, size, weights is None, weights).tolist()
        return chosen

    def noise(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype).normal_()


class PrivateDraws(random.Random):
    """One sample's own numbers, with the same distributions. They follow from its key alone.

    Python derives `uniform`, `gauss` and the like from `random`, which hashes a counter here.
    """

    def __init__(self, stream: int, sample: int) -> None:
        self._counter = self._start = scramble(stream ^ scramble(sample))
        self.gauss_next = None

    @property
    def python(self) -> "PrivateDraws":
        return self

    @property
    def unused(self) -> bool:
        return self._counter == self._start

    def random(self) -> float:
        self._counter += GOLDEN
        return scramble(self._counter) / 2**32

    rand = random

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.random()

    def exp_between(self, low: float, high: float) -> float:
        return math.exp(low + (high - low) * self.random())

    def below(self, stop: int) -> int:
        return int(stop * self.random())

    def _randbelow(self, stop: int) -> int:
        """What `choice`, `randint` and `shuffle` call. Python's own needs 53 random bits."""
        return self.below(stop)

    def permutation(self, count: int) -> list[int]:
        self.shuffle(order := list(range(count)))
        return order

    def weighted(self, weights: Sequence[float]) -> int:
        return self.choices(range(len(weights)), weights)[0]

    def numpy_choice(self, count: int, size: int, weights: Any) -> list[int]:
        if weights is None:
            return [self.below(count) for _ in range(size)]
        left, chosen = list(weights), []
        for _ in range(size):
            chosen.append(self.weighted(left))
            left[chosen[-1]] = 0
        return chosen

    def noise(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.below(2**32))
        return torch.empty(shape, dtype=dtype).normal_(generator=generator)
