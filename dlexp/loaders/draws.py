"""Give a user's Dataset or transform random numbers that depend on `seed`, the epoch and the data.

So ranks never augment alike, however their programs were seeded, and the trainer's own random
numbers stay its own.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dlexp.contracts import Work
from dlexp.seeding import derive, owns_globals, reseeding_with, seed_globals, seeded_globals

_IN_PLACE = ("uniform", "normal", "random", "bernoulli", "exponential", "geometric", "cauchy")
_TAKE_A_GENERATOR = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.poisson),
    *(torch.bernoulli, torch.multinomial, torch.binomial),
    *(torch._standard_gamma, torch._sample_dirichlet),  # behind torch.distributions
    *(torch.Tensor.bernoulli, torch.Tensor.multinomial, torch.Tensor.log_normal_),
    *(getattr(torch.Tensor, f"{name}_") for name in _IN_PLACE),
}
_FILL_LIKE = {torch.rand_like: torch.Tensor.uniform_, torch.randn_like: torch.Tensor.normal_}


class _ThreadGenerator(TorchFunctionMode):
    """Hands a generator of its own to torch's random functions. A mode holds for one thread."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _TAKE_A_GENERATOR:
            if kwargs.get("generator") is None and _on_the_cpu(args, kwargs):
                kwargs = kwargs | {"generator": self._generator}
        elif func in _FILL_LIKE and _on_the_cpu(args, kwargs) and not kwargs.get("generator"):
            return _FILL_LIKE[func](torch.empty_like(*args, **kwargs), generator=self._generator)
        return func(*args, **kwargs)


def _on_the_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if (device := kwargs.get("device")) is not None:
        return torch.device(device).type == "cpu"
    if tensors := [value for value in args if isinstance(value, torch.Tensor)]:
        return tensors[0].is_cpu
    return torch.get_default_device().type == "cpu"


def own_draws(work: Work, *place: int) -> AbstractContextManager[Any]:
    """A block in which the user's code, if there is any, draws the numbers of this place.

    A process's main thread swaps the three global generators. Other threads share those with
    whatever runs beside them, and only torch can be given a generator for one thread.
    """
    if not work.own_code:
        return nullcontext()
    seed = derive(work.seed, *place)
    if owns_globals():
        seed_globals(seed)
        return nullcontext()
    if threading.current_thread() is threading.main_thread():
        return _swapped_globals(seed)
    return _own_generator(seed)


@contextmanager
def _swapped_globals(seed: int) -> Iterator[None]:
    with seeded_globals(seed), reseeding_with(seed_globals):
        yield


@contextmanager
def _own_generator(seed: int) -> Iterator[None]:
    generator = torch.Generator().manual_seed(seed)
    with _ThreadGenerator(generator), reseeding_with(generator.manual_seed):
        yield


def worker_seeds(work: Work, epoch: int, rank: int) -> torch.Generator:
    """For a DataLoader, which would otherwise draw its workers' seeds from the trainer's."""
    return torch.Generator().manual_seed(derive(work.seed, epoch, rank))
