"""The built-in `eval` and `train` recipes: the geometry that they draw, and its operations.

Every decoder follows the same geometry, which depends only on the seed, the epoch, the sample's id
and the picture's size.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dlexp.imaging.ops import Axis, Filter, Frame, Mirror, Operation, Resize
from dlexp.imaging.pass_order import pass_order
from dlexp.index import Array
from dlexp.seeding.hashing import GOLDEN, scramble

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
_BILINEAR, _MIRROR = Filter.BILINEAR, Mirror()
_LONGEST_SUM = 65_536


class AxisCrop(NamedTuple):
    """Along one axis, take `length` pixels from `start`, resize them, and crop from `origin` on."""

    start: int
    length: int
    resized: int
    origin: int


class View(NamedTuple):
    """The part of a picture that a recipe takes for one sample, and whether it is then mirrored."""

    across: AxisCrop
    down: AxisCrop
    flip: bool


def draw_view(
    recipe: tuple[int, int, int, int, int], sample: int, width: int, height: int
) -> tuple[Axis, Axis, bool]:
    """Return a sample's `View` as plain tuples. `recipe` is the result of `Recipe.numbers`.

    This function runs both as Python and compiled by numba, so it may use only what numba supports.
    """
    train, resize, crop, seed, epoch = recipe
    if not train:  # this is `Resize` followed by `CenterCrop`, rounded as in torchvision
        w = resize if width <= height else int(resize * width / height)
        h = resize if height <= width else int(resize * height / width)
        return (0, width, w, round((w - crop) / 2)), (0, height, h, round((h - crop) / 2)), False

    key = scramble(scramble(scramble(scramble(seed >> 32) ^ seed) + epoch) ^ scramble(sample))

    def uniform(draw: int) -> float:
        return float(scramble(key + (draw + 1) * GOLDEN) / 2**32)

    # The draws have the distribution of `RandomResizedCrop` and `RandomHorizontalFlip` by default.
    widest, flip = 4 / 3, uniform(0) < 0.5
    for attempt in range(10):
        area = width * height * (0.08 + 0.92 * uniform(3 + 2 * attempt))
        aspect = widest ** (2 * uniform(4 + 2 * attempt) - 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            x, y = int(uniform(1) * (width - w + 1)), int(uniform(2) * (height - h + 1))
            return (x, w, crop, 0), (y, h, crop, 0), flip
    # No draw fitted this thin picture, so take the largest central box with an allowed ratio.
    w, h = min(width, round(height * widest)), min(height, round(width * widest))
    return ((width - w) // 2, w, crop, 0), ((height - h) // 2, h, crop, 0), flip


def operations(view: tuple[Axis, Axis, bool], crop: int) -> list[Operation]:
    """Return the operations that take a view of a picture, as `crop` x `crop` pixels."""
    across, down, flip = view
    left, width, new_width, origin_x = across
    top, height, new_height, origin_y = down
    first: Operation
    if width == new_width and height == new_height:
        first = Frame(crop, crop, left + origin_x, top + origin_y)
    else:
        order = pass_order(width, height, new_width, new_height)
        first = Resize(crop, crop, across, down, _BILINEAR, order)
    return [first, _MIRROR] if flip else [first]


def _nearest_pixels(axis: AxisCrop, count: int) -> Array:
    """Return the row or column of the picture that lies under each of `count` output pixels."""
    # Pillow adds the step up from the first pixel on, and its rounding errors decide where a centre
    # falls exactly between two pixels. The sum starts later only for an extremely thin picture.
    first = max(axis.origin - _LONGEST_SUM, 0)
    steps = np.full(axis.origin - first + count, axis.length / axis.resized)
    steps[0] *= first + 0.5
    pixels: Array = axis.start + steps.cumsum()[-count:].astype(np.intp)
    return pixels


@dataclass(frozen=True)
class Recipe:
    """The settings of a built-in recipe.

    Attributes:
        train: Whether to take a random resized crop and flip. Otherwise the centre is taken.
        resize: The length to which the eval recipe resizes the shorter side.
        crop: The width and height of the result.
        normalise: Whether the result is float32, normalised by `MEAN` and `STD`, or uint8.
        seed: The seed from which the train recipe draws.
    """

    train: bool
    resize: int
    crop: int
    normalise: bool
    seed: int

    @property
    def affine(self) -> Array:
        """The gain and the bias of each channel, as 2 x 3, that turn a level into a value."""
        mean, std = (MEAN, STD) if self.normalise else ((0.0,) * 3, (1 / 255,) * 3)
        return np.array([1 / 255 / np.array(std), -np.array(mean) / std], np.float32)

    @property
    def table(self) -> Array:
        """The value that `ToTensor` and `Normalize` give each level, as 3 x 256 and to the bit."""
        mean, std = (np.array(values, np.float32)[:, None] for values in (MEAN, STD))
        table: Array = (np.arange(256, dtype=np.float32) / np.float32(255) - mean) / std
        return table

    def numbers(self, epoch: int) -> tuple[int, int, int, int, int]:
        """Return the settings and the epoch as the tuple of integers that `draw_view` takes."""
        return int(self.train), self.resize, self.crop, self.seed, epoch

    def view(self, width: int, height: int, epoch: int, sample: int) -> View:
        """Return the geometry that this recipe draws for one sample.

        Args:
            width: The width of the stored picture.
            height: The height of the stored picture.
            epoch: The epoch.
            sample: The sample's id.

        Example:
            across, down, flip = recipe.view(500, 375, epoch=0, sample=17)
        """
        across, down, flip = draw_view(self.numbers(epoch), sample, width, height)
        return View(AxisCrop(*across), AxisCrop(*down), flip)

    def apply_nearest(self, values: Array, view: View, picture_size: tuple[int, int]) -> Array:
        """Crop, resize and flip a mask or a depth map with its picture, and keep its values.

        Each pixel of the result is the stored value under the centre of the same pixel of the
        picture's result. It equals what Pillow's `NEAREST` filter gives.

        Args:
            values: An array of any dtype, whose last two dimensions are height and width.
            view: The result of `view` for the picture.
            picture_size: The width and height of the picture.

        Raises:
            ValueError: If the array has another size than the picture.

        Example:
            view = recipe.view(*picture.size, epoch, sample)
            mask = recipe.apply_nearest(mask, view, picture.size)  # crop x crop
        """
        width, height = picture_size
        if values.shape[-2:] != (height, width):
            raise ValueError(
                f"its shape is {values.shape}, but its picture is {height} high and {width} wide"
            )
        columns = _nearest_pixels(view.across, self.crop)
        left, right = columns[0], columns[-1] + 1
        rows = values[..., _nearest_pixels(view.down, self.crop), left:right]
        result: Array = rows.take((columns[::-1] if view.flip else columns) - left, axis=-1)
        return result
