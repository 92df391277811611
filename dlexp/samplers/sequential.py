"""`sampler=sequential` delivers the samples in the order of their ids, in every epoch."""

from typing import ClassVar

from dlexp.contracts import Ranges, Sampler


class Sequential(Sampler):
    shuffles: ClassVar[bool] = False
    permutes: ClassVar[bool] = True

    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        return blocks
