"""The order of the index."""

from dlexp.contracts import Ranges, Sampler


class Sequential(Sampler):
    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        return blocks
