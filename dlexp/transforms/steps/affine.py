"""Plans for the steps that rotate, shear and shift.

A matrix must equal the library's to the last bit, because it decides which pixel is the nearest.
The floating-point operations here therefore come in the same order as in the libraries.
"""

import math
from collections.abc import Sequence
from typing import Any

from dlexp.transforms.draws import Draws
from dlexp.transforms.picture import Picture, Unsupported
from dlexp.transforms.steps.registry import affine_filter_of, fill_of, is_v2, plans

Pair = Sequence[float]
Matrix = tuple[float, float, float, float, float, float]


def middle(picture: Picture) -> Pair:
    return picture.width / 2, picture.height / 2


def _about(linear: tuple[float, float, float, float], centre: Pair, shift: Pair) -> Matrix:
    """Return the matrix that undoes `shift`, and then applies `linear` about `centre`."""
    (a, b, d, e), x, y = linear, -centre[0] - shift[0], -centre[1] - shift[1]
    return a, b, a * x + b * y + centre[0], d, e, d * x + e * y + centre[1]


def rotation(degrees: float, centre: Pair) -> Matrix:
    """Return the matrix of Pillow's `rotate`."""
    angle = -math.radians(degrees % 360.0)
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    return _about((cos, sin, -sin, cos), centre, (0, 0))


def warp(
    v2: bool,
    centre: Pair,
    degrees: float = 0,
    shift: Pair = (0, 0),
    scale: float = 1,
    shear: Pair = (0, 0),
) -> Matrix:
    """Return the matrix of torchvision's `affine`, in v1 or v2. `shear` is in degrees too."""
    angle, across, down = math.radians(degrees), math.radians(shear[0]), math.radians(shear[1])
    cos, sin, stretch = math.cos(angle - down), math.sin(angle - down), math.cos(down)
    slope = math.tan(across)
    d, e = -sin / stretch / scale, cos / stretch / scale
    if not v2:
        a = (math.cos(angle) - sin * slope / stretch) / scale
        b = (math.sin(angle) + cos * slope / stretch) / scale
        return _about((a, b, d, e), centre, shift)
    a = (math.cos(angle) - sin / stretch * slope) / scale
    b = (math.sin(angle) + cos / stretch * slope) / scale
    x, y = centre[0] + shift[0], centre[1] + shift[1]
    return a, b, centre[0] - a * x - b * y, d, e, centre[1] - d * x - e * y


@plans("RandomRotation", tolerance=1)
def random_rotation(step: Any, picture: Picture, draws: Draws) -> None:
    kind, fill = affine_filter_of(step.interpolation), fill_of(step, picture)
    if step.expand:
        raise Unsupported
    picture.affine(
        rotation(draws.between(*step.degrees), step.center or middle(picture)), kind, fill
    )


@plans("RandomAffine", tolerance=1)
def random_affine(step: Any, picture: Picture, draws: Draws) -> None:
    kind, fill = affine_filter_of(step.interpolation), fill_of(step, picture)
    degrees, shift, shear = draws.between(*step.degrees), [0, 0], [0.0, 0.0]
    if step.translate is not None:
        farthest = step.translate[0] * picture.width, step.translate[1] * picture.height
        shift = [round(draws.between(-most, most)) for most in farthest]
    scale = 1.0 if step.scale is None else draws.between(*step.scale)
    for axis in range(len(step.shear or ()) // 2):
        shear[axis] = draws.between(step.shear[2 * axis], step.shear[2 * axis + 1])
    centre = step.center or middle(picture)
    picture.affine(warp(is_v2(step), centre, degrees, shift, scale, shear), kind, fill)
