"""A new random order of the blocks in each epoch."""

import numpy as np

from dlexp.contracts import Ranges, Sampler


class Shuffle(Sampler):
    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,)))
        order = rng.permutation(len(blocks.starts))
        return Ranges(blocks.starts[order], blocks.stops[order])
