"""The geometry of the eval and train recipes, as plain data that every decoder follows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dlexp.index import Array
from dlexp.seeding.hashing import GOLDEN, scramble

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
Axis = tuple[int, int, int, int]


class AxisCrop(NamedTuple):
    """Along one axis: take `length` pixels from `start`, resize them, and crop at `origin`."""

    start: int
    length: int
    resized: int
    origin: int


class View(NamedTuple):
    across: AxisCrop
    down: AxisCrop
    flip: bool


def geometry(
    recipe: tuple[int, int, int, int, int], sample: int, width: int, height: int
) -> tuple[Axis, Axis, bool]:
    """A `View` as plain tuples. This runs both as Python and compiled."""
    train, resize, crop, seed, epoch = recipe
    if not train:  # `Resize` and `CenterCrop`, rounded as torchvision rounds
        w = resize if width <= height else int(resize * width / height)
        h = resize if height <= width else int(resize * height / width)
        return (0, width, w, round((w - crop) / 2)), (0, height, h, round((h - crop) / 2)), False

    key = scramble(scramble(scramble(scramble(seed >> 32) ^ seed) + epoch) ^ scramble(sample))

    def uniform(draw: int) -> float:
        return float(scramble(key + (draw + 1) * GOLDEN) / 2**32)

    # The distribution of `RandomResizedCrop` and `RandomHorizontalFlip` at their defaults.
    widest, flip = 4 / 3, uniform(0) < 0.5
    for attempt in range(10):
        area = width * height * (0.08 + 0.92 * uniform(3 + 2 * attempt))
        aspect = widest ** (2 * uniform(4 + 2 * attempt) - 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            x, y = int(uniform(1) * (width - w + 1)), int(uniform(2) * (height - h + 1))
            return (x, w, crop, 0), (y, h, crop, 0), flip
    # Too thin for any draw: the largest central piece of an allowed shape.
    w, h = min(width, round(height * widest)), min(height, round(width * widest))
    return ((width - w) // 2, w, crop, 0), ((height - h) // 2, h, crop, 0), flip


@dataclass(frozen=True)
class Recipe:
    train: bool
    resize: int
    crop: int
    normalise: bool
    seed: int

    @property
    def affine(self) -> Array:
        mean, std = (MEAN, STD) if self.normalise else ((0.0,) * 3, (1 / 255,) * 3)
        return np.array([1 / 255 / np.array(std), -np.array(mean) / std], np.float32)

    @property
    def table(self) -> Array:
        """What `ToTensor` and `Normalize` make of each channel's grey levels, to the bit."""
        mean, std = (np.array(values, np.float32)[:, None] for values in (MEAN, STD))
        table: Array = (np.arange(256, dtype=np.float32) / np.float32(255) - mean) / std
        return table

    def numbers(self, epoch: int) -> tuple[int, int, int, int, int]:
        return int(self.train), self.resize, self.crop, self.seed, epoch

    def view(self, width: int, height: int, epoch: int, sample: int) -> View:
        across, down, flip = geometry(self.numbers(epoch), sample, width, height)
        return View(AxisCrop(*across), AxisCrop(*down), flip)
