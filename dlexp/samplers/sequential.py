"""The order of the index."""

from typing import ClassVar

from dlexp.contracts import Ranges, Sampler


class Sequential(Sampler):
    shuffles: ClassVar[bool] = False

    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        return blocks
