"""The random numbers that steps are planned with."""

import random
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch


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


class SeededDraws:
    """Draws what `GlobalDraws` would after `seed_globals(seed)`, and touches no global generator.

    So a sample comes out alike whether or not its transform is compiled. Most transforms use only
    one of the three libraries, so each generator is seeded when it is first needed. A thread must
    be done with one object before it draws from the next.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._python: random.Random | None = None
        self._numpy: np.random.RandomState | None = None
        self._torch: _Generators | None = None

    @property
    def unused(self) -> bool:
        python_unused = not self._python or self._python.getstate() == _state_after(self._seed)
        return python_unused and self._numpy is None and self._torch is None

    @property
    def python(self) -> random.Random:
        if self._python is None:
            self._python = random.Random(self._seed)
        return self._python

    def _seeded(self) -> "_Generators":
        self._torch = _this_thread
        _this_thread.generator.manual_seed(self._seed)
        return _this_thread

    def rand(self) -> float:
        return self.between(0.0, 1.0)

    def between(self, low: float, high: float) -> float:
        own = self._torch or self._seeded()
        return own.real.uniform_(low, high, generator=own.generator).item()

    def exp_between(self, low: float, high: float) -> float:
        own = self._torch or self._seeded()
        return own.real.uniform_(low, high, generator=own.generator).exp_().item()

    def below(self, stop: int) -> int:
        own = self._torch or self._seeded()
        return int(own.whole.random_(0, stop, generator=own.generator).item())

    def permutation(self, count: int) -> list[int]:
        own = self._torch or self._seeded()
        return torch.randperm(count, generator=own.generator, device="cpu").tolist()

    def weighted(self, weights: Sequence[float]) -> int:
        own = self._torch or self._seeded()
        odds = torch.tensor(weights, device="cpu")
        return int(torch.multinomial(odds, 1, generator=own.generator))

    def numpy_choice(self, count: int, size: int, weights: Any) -> list[int]:
        if self._numpy is None:
            self._numpy = _this_thread.numpy
            self._numpy.seed(self._seed)
        chosen: list[int] = self._numpy.choice(count, size, weights is None, weights).tolist()
        return chosen

    def noise(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        own = self._torch or self._seeded()
        return torch.empty(shape, dtype=dtype, device="cpu").normal_(generator=own.generator)


class _Generators(threading.local):
    """Each thread's generators and one-element tensors, which cost more to make than to use."""

    def __init__(self) -> None:
        self.generator = torch.Generator()
        self.numpy = np.random.RandomState(0)
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.whole = torch.empty((), dtype=torch.int64, device="cpu")


_this_thread = _Generators()


def _state_after(seed: int) -> tuple[Any, ...]:
    return random.Random(seed).getstate()
