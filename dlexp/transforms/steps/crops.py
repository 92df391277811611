"""Plans for the steps that resize, crop, pad and flip."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from dlexp.imaging import ops
from dlexp.imaging.ops import BLACK, Fill, Filter, Padding
from dlexp.transforms.draws import Draws
from dlexp.transforms.picture import BYTES, IMAGE, Picture, Unsupported
from dlexp.transforms.steps.registry import (
    ANY_PICTURE,
    colour_of,
    fill_of,
    filter_of,
    happens,
    is_v2,
    plans,
)

Box = tuple[int, int, int, int]
"""A box is given as left, top, width and height."""
ATTEMPTS = 10
"""The number of random boxes that the libraries draw before they give up on one that fits."""
_PADDINGS = {padding.name.lower(): padding for padding in Padding}


def _resize_filter(step: Any, picture: Picture) -> Filter:
    """Return a step's filter. On a tensor, only a resize that torch does in uint8 is planned."""
    kind = filter_of(step.interpolation)
    if picture.form != IMAGE and not (step.antialias and kind in (Filter.BILINEAR, Filter.BICUBIC)):
        raise Unsupported
    return kind


@plans("v1.Resize", seeds=1)
@plans("v2.Resize", (IMAGE, BYTES), seeds=1)
def resize(step: Any, picture: Picture, draws: Draws) -> None:
    size, most = [step.size] if isinstance(step.size, int) else step.size, step.max_size
    if size is None or (most is not None and (len(size) == 2 or most <= size[0])):
        raise Unsupported
    if len(size) == 2:
        height, width = size
    else:
        old_short, old_long = sorted((picture.width, picture.height))
        short, long = size[0], int(size[0] * old_long / old_short)
        if most is not None and long > most:
            short, long = int(most * short / long), most
        width, height = (short, long) if picture.width <= picture.height else (long, short)
    if min(width, height) < 1:
        raise Unsupported
    picture.resize(width, height, _resize_filter(step, picture))


@lru_cache(maxsize=64)
def _logarithms(ratio: tuple[float, ...]) -> list[float]:
    return torch.tensor(ratio).log().tolist()


def log_ratio(step: Any) -> list[float]:
    """Return the range of the aspect ratio's logarithm, rounded to float32 as in torchvision."""
    found: list[float] = step._log_ratio.tolist() if is_v2(step) else _logarithms(tuple(step.ratio))
    return found


def _central(picture: Picture, ratio: Sequence[float]) -> Box:
    """Return the largest central box with an allowed aspect ratio, for when no draw fits."""
    width, height = picture.width, picture.height
    if width / height < min(ratio):
        height = round(width / min(ratio))
    elif width / height > max(ratio):
        width = round(height * max(ratio))
    return (picture.width - width) // 2, (picture.height - height) // 2, width, height


def _resized_crop(picture: Picture, box: Box, size: Sequence[int], kind: Filter) -> None:
    if min(box[2:]) < 1:
        raise ValueError(f"The crop of {picture.width} x {picture.height} pixels is empty.")
    picture.crop(*box)
    picture.resize(size[1], size[0], kind)


@plans("v1.RandomResizedCrop", seeds=3)
@plans("v2.RandomResizedCrop", (IMAGE, BYTES), seeds=3)
def random_resized_crop(step: Any, picture: Picture, draws: Draws) -> None:
    kind, logarithms = _resize_filter(step, picture), log_ratio(step)
    for _ in range(ATTEMPTS):
        area = picture.width * picture.height * draws.between(step.scale[0], step.scale[1])
        aspect = draws.exp_between(*logarithms)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= picture.width and 0 < height <= picture.height:
            top = draws.below(picture.height - height + 1)
            box = draws.below(picture.width - width + 1), top, width, height
            break
    else:
        box = _central(picture, step.ratio)
    _resized_crop(picture, box, step.size, kind)


@plans("timm.RandomResizedCropAndInterpolation", seeds=3)
def timm_resized_crop(step: Any, picture: Picture, draws: Draws) -> None:
    random, several = draws.python, isinstance(step.interpolation, list | tuple)
    kinds = [*map(filter_of, step.interpolation if several else [step.interpolation])]
    for _ in range(ATTEMPTS):
        area = random.uniform(*step.scale) * (picture.width * picture.height)
        aspect = math.exp(random.uniform(math.log(step.ratio[0]), math.log(step.ratio[1])))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if width <= picture.width and height <= picture.height:
            top = random.randint(0, picture.height - height)
            box = random.randint(0, picture.width - width), top, width, height
            break
    else:
        box = _central(picture, step.ratio)
    kind = random.choice(kinds) if several else kinds[0]
    if min(box[2:]) < 1:  # timm may draw an empty crop of a tiny picture, which resizes to black
        picture.resize(step.size[1], step.size[0], Filter.NEAREST)
        picture.add(ops.Brightness(0))
    else:
        _resized_crop(picture, box, step.size, kind)


def _check_padding(picture: Picture, sides: Sequence[int], padding: Padding) -> None:
    """Raise `Unsupported` for padding that the operations cannot reproduce.

    A fill colour added after a conversion would wrongly pass through the lookup table. On a tensor,
    torch mirrors the picture at most once.
    """
    if min(sides) < 0 or (picture.table is not None and padding == Padding.CONSTANT):
        raise Unsupported
    if picture.form != IMAGE and padding in (Padding.REFLECT, Padding.SYMMETRIC):
        left, top, right, bottom = sides
        if max(left, right) >= picture.width or max(top, bottom) >= picture.height:
            raise Unsupported


def _sides(padding: int | Sequence[int]) -> Sequence[int]:
    """Expand one, two or four numbers to the padding on the left, top, right and bottom."""
    return [padding] * 4 if isinstance(padding, int) else list(padding) * (4 // len(padding))


def _centre(picture: Picture, size: Sequence[int], padding: Padding, fill: Fill) -> None:
    height, width = size
    wider, higher = max(width - picture.width, 0), max(height - picture.height, 0)
    if wider or higher:
        sides = wider // 2, higher // 2, (wider + 1) // 2, (higher + 1) // 2
        _check_padding(picture, sides, padding)
        picture.pad(sides, padding, fill)
    left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
    picture.crop(left, top, width, height)


@plans("CenterCrop", ANY_PICTURE, seeds=1)
def center_crop(step: Any, picture: Picture, draws: Draws) -> None:
    _centre(picture, step.size, Padding.CONSTANT, BLACK)


@plans("timm.CenterCropOrPad", seeds=1)
def center_crop_or_pad(step: Any, picture: Picture, draws: Draws) -> None:
    _centre(picture, step.size, _PADDINGS[step.padding_mode], colour_of(step.fill, picture))


@plans("Pad", ANY_PICTURE, seeds=1)
def pad(step: Any, picture: Picture, draws: Draws) -> None:
    sides, padding = _sides(step.padding), _PADDINGS[step.padding_mode]
    _check_padding(picture, sides, padding)
    picture.pad(sides, padding, fill_of(step, picture))


def _crop_paddings(step: Any, picture: Picture, v2: bool) -> list[Sequence[int]]:
    """Return the paddings that `RandomCrop` applies, in order.

    v1 pads up to three times, which differs from padding once if the mode mirrors the picture.
    """
    left, top, right, bottom = _sides(step.padding or 0)
    if v2:  # v2 stores them as left, right, top and bottom
        top, right = right, top
    wider = max(step.size[1] - picture.width - left - right, 0)
    higher = max(step.size[0] - picture.height - top - bottom, 0)
    if not (wider or higher):
        return [(left, top, right, bottom)]
    if not step.pad_if_needed:
        raise Unsupported  # the original step raises its own error
    if v2:
        return [(left + wider, top + higher, right + wider, bottom + higher)]
    return [(left, top, right, bottom), (wider, 0, wider, 0), (0, higher, 0, higher)]


@plans("RandomCrop", ANY_PICTURE)
def random_crop(step: Any, picture: Picture, draws: Draws) -> None:
    (height, width), v2 = step.size, is_v2(step)
    if paddings := [sides for sides in _crop_paddings(step, picture, v2) if any(sides)]:
        padding, fill = _PADDINGS[step.padding_mode], fill_of(step, picture)
        for sides in paddings:
            _check_padding(picture, sides, padding)
        for sides in paddings:
            picture.pad(sides, padding, fill)
    spare_rows, spare_columns = picture.height - height, picture.width - width
    if spare_rows or spare_columns:  # v2 draws nothing along an axis that leaves no choice
        top = draws.below(spare_rows + 1) if spare_rows or not v2 else 0
        left = draws.below(spare_columns + 1) if spare_columns or not v2 else 0
        picture.crop(left, top, width, height)


@plans("RandomHorizontalFlip", ANY_PICTURE)
def horizontal_flip(step: Any, picture: Picture, draws: Draws) -> None:
    if happens(step, draws):
        picture.add(ops.Mirror())


@plans("RandomVerticalFlip", ANY_PICTURE)
def vertical_flip(step: Any, picture: Picture, draws: Draws) -> None:
    if happens(step, draws):
        picture.add(ops.UpsideDown())
