"""The geometry of the eval and train recipes, as plain data that every decoder follows."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class Span(NamedTuple):
    """Along one axis: take `length` pixels from `start`, resize them, and crop at `origin`."""

    start: int
    length: int
    resized: int
    origin: int

    def reach(self, size: int) -> int:
        """The input position before which lie all the pixels that `size` outputs are made from."""
        scale = self.length / self.resized
        end = math.ceil((self.origin + size) * scale + 2 * max(scale, 1)) + 1
        return self.start + min(end, self.length)


class View(NamedTuple):
    across: Span
    down: Span
    flip: bool


@dataclass(frozen=True)
class Recipe:
    train: bool
    resize: int
    crop: int
    normalise: bool
    seed: int

    def view(self, width: int, height: int, epoch: int, sample: int) -> View:
        if self.train:
            return self._random(width, height, random.Random(f"{self.seed}/{epoch}/{sample}"))
        return View(self._centre(width, height), self._centre(height, width), False)

    def _centre(self, side: int, other: int) -> Span:
        """`Resize` and `CenterCrop`, rounded as torchvision rounds."""
        resized = self.resize if side <= other else int(self.resize * side / other)
        return Span(0, side, resized, round((resized - self.crop) / 2))

    def _random(self, width: int, height: int, rng: random.Random) -> View:
        """The distribution of `RandomResizedCrop` and `RandomHorizontalFlip` at their defaults."""
        widest = 4 / 3
        for _ in range(10):
            area = width * height * rng.uniform(0.08, 1)
            aspect = widest ** rng.uniform(-1, 1)
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                x, y = int(rng.random() * (width - w + 1)), int(rng.random() * (height - h + 1))
                break
        else:  # too thin for any draw: the largest central piece of an allowed shape
            w, h = min(width, round(height * widest)), min(height, round(width * widest))
            x, y = (width - w) // 2, (height - h) // 2
        return View(Span(x, w, self.crop, 0), Span(y, h, self.crop, 0), rng.random() < 0.5)
