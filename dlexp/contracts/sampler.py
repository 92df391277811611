"""What a sampler promises."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from dlexp.contracts.base import Ranges
from dlexp.contracts.option import Option
from dlexp.index import Array
from dlexp.seeding.permutation import Permutation


def permuted(blocks: Ranges, seed: int, epoch: int) -> Ranges:
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,)))
    order = rng.permutation(len(blocks.starts))
    return Ranges(blocks.starts[order], blocks.stops[order])


@dataclass(frozen=True)
class Samples:
    """What a sampler may know of the open dataset."""

    count: int
    """Ids lie below this, whatever `dataset.limit` leaves of them."""
    blocks: Ranges
    one_by_one: bool
    """Whether a single sample can be read and decoded at the cost of one."""
    labels: Callable[[], Array | None]
    """Returns each id's class, if that is known without reading the samples."""


class Sampler(Option):
    tail: Literal["auto", "keep", "drop", "pad"] = "auto"
    elastic: bool = False
    lanes: Annotated[int, Field(ge=1, le=65_536)] = 8
    shuffles: ClassVar[bool] = True
    permutes: ClassVar[bool] = False
    """Whether each order holds every row exactly once, so that its length is known beforehand."""
    repeats: ClassVar[bool] = False
    """Whether an order holds ids many times. Each batch then gets random draws of its own."""
    expands: ClassVar[bool] = False
    """Whether it is a `GraphSampler`."""

    def fitted(self, samples: Samples) -> "Sampler":
        """Return the sampler whose `order` is used for these samples. Each rank calls this once."""
        return self

    def lazy_order(self, count: int, seed: int, epoch: int) -> Permutation | None:
        """Return which of `count` samples stands at each position, without listing them.

        A source that `reads_singly` is asked for this in place of `order`, unless it is None.
        """
        return None

    def mixing(self, blocks: Ranges, usual: int = 65_536) -> int:
        """Return the size of the shuffle window: among how many decoded rows to shuffle."""
        return 0

    @abstractmethod
    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        """Return the blocks in the epoch's order, of which ranks take consecutive shares.

        Every rank calls this for itself, so it must depend on its arguments alone.
        """
