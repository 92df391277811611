"""Shuffle very many numbers without storing their order, through a keyed permutation."""

import math

import numpy as np

from dlexp.index import Array

_ROUNDS = 6


class Permutation:
    """Maps the numbers from 0 to `count - 1` onto themselves, one to one.

    It is a Feistel network over the smallest square that holds `count` numbers. A result that is
    out of range goes through the network again, which is known as cycle walking.

    Example:
        ids = Permutation(count, seed, epoch)(np.arange(64))
    """

    def __init__(self, count: int, *key: int) -> None:
        self._count, self._side = count, np.uint64(math.isqrt(count - 1) + 1)
        self._keys = np.random.SeedSequence([count, *key]).generate_state(_ROUNDS, np.uint64)

    def __call__(self, positions: Array) -> Array:
        return self._walk(positions, backwards=False)

    def inverse(self, values: Array) -> Array:
        """Return the positions that map to these values."""
        return self._walk(values, backwards=True)

    def _walk(self, numbers: Array, backwards: bool) -> Array:
        found = self._once(numbers.astype(np.uint64), backwards)
        outside = np.flatnonzero(found >= self._count)
        while len(outside):
            found[outside] = self._once(found[outside], backwards)
            outside = outside[found[outside] >= self._count]
        return found.astype(np.int64)

    def _once(self, numbers: Array, backwards: bool) -> Array:
        side = self._side
        left, right = np.divmod(numbers, side)
        for key in self._keys[::-1] if backwards else self._keys:
            if backwards:
                left, right = (right + side - self._mixed(left, key)) % side, left
            else:
                left, right = right, (left + self._mixed(right, key)) % side
        joined: Array = left * side + right
        return joined

    def _mixed(self, half: Array, key: np.uint64) -> Array:
        x = (half + key) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        mixed: Array = ((x >> np.uint64(32)) * self._side) >> np.uint64(32)
        return mixed
