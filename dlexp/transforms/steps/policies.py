"""Plans for torchvision's TrivialAugment, RandAugment and AutoAugment.

The magnitudes are read from the installed library rather than repeated here.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from dlexp.imaging import ops
from dlexp.transforms.draws import Draws, as_float32
from dlexp.transforms.picture import Picture, Unsupported
from dlexp.transforms.steps.affine import middle, rotation, warp
from dlexp.transforms.steps.registry import affine_filter_of, fill_of, is_v2, plans

Space = Mapping[str, tuple[list[float] | None, bool]]
"""Maps an augmentation's name to its magnitudes, if any, and to whether they get a random sign."""
_ENHANCERS: dict[str, Callable[[float], ops.Operation]] = {
    "Brightness": ops.Brightness,
    "Color": ops.Saturation,
    "Contrast": ops.Contrast,
    "Sharpness": ops.Sharpness,
}
_PLAIN: dict[str, ops.Operation] = {
    "AutoContrast": ops.Autocontrast(),
    "Equalize": ops.Equalize(),
    "Invert": ops.Solarize(0),
}
_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_NAMES = {*_ENHANCERS, *_PLAIN, *_MOVES, "Posterize", "Solarize", "Identity"}
_AUTO_AUGMENT_BINS = 10


@lru_cache(maxsize=256)
def _space_v1(method: Any, *arguments: Any) -> Space:
    space = method(*arguments).items()
    return {
        name: (sizes.tolist() if sizes.ndim else None, signed) for name, (sizes, signed) in space
    }


@lru_cache(maxsize=256)
def _space_v2(items: tuple[Any, ...], *arguments: int) -> Space:
    space = {name: (function(*arguments), signed) for name, (function, signed) in items}
    return {name: (s if s is None else s.tolist(), signed) for name, (s, signed) in space.items()}


class _Policy:
    """Draws and applies the augmentations of any of the three policies, for one picture."""

    def __init__(self, step: Any, picture: Picture, draws: Draws, bins: int, sized: bool = True):
        self._picture, self._draws, self.v2 = picture, draws, is_v2(step)
        self._kind, self._fill = affine_filter_of(step.interpolation), fill_of(step, picture)
        size = picture.height, picture.width
        if self.v2:
            self.space = _space_v2(tuple(step._AUGMENTATION_SPACE.items()), bins, *size)
        else:
            self.space = _space_v1(step._augmentation_space, bins, *[size] * sized)
        if not self.space.keys() <= _NAMES:
            raise Unsupported

    def draw_name(self) -> str:
        return list(self.space)[self._draws.below(len(self.space))]

    def draw_sign(self, name: str) -> int:
        if not self.space[name][1]:
            return 1
        negative = self._draws.rand() <= 0.5 if self.v2 else self._draws.below(2)
        return -1 if negative else 1

    def apply(self, name: str, level: int, sign: int) -> None:
        picture, magnitudes = self._picture, self.space[name][0]
        magnitude = sign * magnitudes[level] if magnitudes else 0.0
        if name in _MOVES:
            picture.affine(self._matrix(name, magnitude), self._kind, self._fill)
        elif name in _ENHANCERS:
            picture.add(_ENHANCERS[name](1.0 + magnitude))
        elif name in _PLAIN:
            picture.add(_PLAIN[name])
        elif name == "Posterize":
            picture.add(ops.Posterize(int(magnitude)))
        elif name == "Solarize":
            picture.add(ops.Solarize(255.0 * magnitude if self.v2 else magnitude))

    def _matrix(self, name: str, magnitude: float) -> tuple[float, ...]:
        if name == "Rotate":
            return rotation(magnitude, middle(self._picture))
        sheared = name.startswith("Shear")
        amount = math.degrees(math.atan(magnitude)) if sheared else int(magnitude)
        along = (amount, 0) if name.endswith("X") else (0, amount)
        if sheared:
            return warp(self.v2, (0, 0), shear=along)
        return warp(self.v2, middle(self._picture), shift=along)


@plans("TrivialAugmentWide", tolerance=1, seeds=32)
def trivial_augment(step: Any, picture: Picture, draws: Draws) -> None:
    policy = _Policy(step, picture, draws, step.num_magnitude_bins, sized=False)
    name = policy.draw_name()
    level = draws.below(step.num_magnitude_bins) if policy.space[name][0] else 0
    policy.apply(name, level, policy.draw_sign(name))


@plans("RandAugment", tolerance=1, seeds=24)
def rand_augment(step: Any, picture: Picture, draws: Draws) -> None:
    policy = _Policy(step, picture, draws, step.num_magnitude_bins)
    for _ in range(step.num_ops):
        name = policy.draw_name()
        policy.apply(name, step.magnitude, policy.draw_sign(name))


@plans("v1.AutoAugment", tolerance=1, seeds=24)
def auto_augment_v1(step: Any, picture: Picture, draws: Draws) -> None:
    policy = _Policy(step, picture, draws, _AUTO_AUGMENT_BINS)
    operations = step.policies[draws.below(len(step.policies))]
    chances, signs = [draws.rand(), draws.rand()], [draws.below(2), draws.below(2)]
    for n, (name, probability, level) in enumerate(operations):
        if chances[n] <= as_float32(probability):
            policy.apply(name, level, -1 if policy.space[name][1] and not signs[n] else 1)


@plans("v2.AutoAugment", tolerance=1, seeds=24)
def auto_augment_v2(step: Any, picture: Picture, draws: Draws) -> None:
    policy = _Policy(step, picture, draws, _AUTO_AUGMENT_BINS)
    for name, probability, level in step._policies[draws.below(len(step._policies))]:
        if draws.rand() <= as_float32(probability):
            policy.apply(name, level, policy.draw_sign(name))
