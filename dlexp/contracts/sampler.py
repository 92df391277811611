"""What a sampler promises."""

from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np

from dlexp.contracts.base import Part, Ranges


def permuted(blocks: Ranges, seed: int, epoch: int) -> Ranges:
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,)))
    order = rng.permutation(len(blocks.starts))
    return Ranges(blocks.starts[order], blocks.stops[order])


class Sampler(Part):
    tail: Literal["auto", "keep", "drop", "pad"] = "auto"
    shuffles: ClassVar[bool] = True
    permutes: ClassVar[bool] = False
    """Whether each order holds every row exactly once, so that its length is known beforehand."""
    expands: ClassVar[bool] = False
    """Whether it is a `GraphSampler`."""

    def mixing(self, blocks: Ranges, usual: int = 65_536) -> int:
        """Among how many decoded samples the loader is to shuffle."""
        return 0

    @abstractmethod
    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        """The blocks in the epoch's order. A pure function; ranks take consecutive shares."""
