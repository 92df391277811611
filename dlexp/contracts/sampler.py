"""What a sampler promises."""

from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np

from dlexp.contracts.base import Ranges
from dlexp.contracts.option import Option


def permuted(blocks: Ranges, seed: int, epoch: int) -> Ranges:
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,)))
    order = rng.permutation(len(blocks.starts))
    return Ranges(blocks.starts[order], blocks.stops[order])


class Sampler(Option):
    tail: Literal["auto", "keep", "drop", "pad"] = "auto"
    shuffles: ClassVar[bool] = True
    permutes: ClassVar[bool] = False
    """Whether each order holds every row exactly once, so that its length is known beforehand."""
    expands: ClassVar[bool] = False
    """Whether it is a `GraphSampler`."""

    def mixing(self, blocks: Ranges, usual: int = 65_536) -> int:
        """Return the size of the shuffle window: among how many decoded rows to shuffle."""
        return 0

    @abstractmethod
    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        """Return the blocks in the epoch's order, of which ranks take consecutive shares.

        Every rank calls this for itself, so it must depend on its arguments alone.
        """
