"""The plan for timm's `AugmentOp`, from which its RandAugment and AutoAugment are built."""

import math
from collections.abc import Callable
from typing import Any

from dlexp.imaging import ops
from dlexp.transforms.draws import Draws
from dlexp.transforms.picture import Picture, Unsupported
from dlexp.transforms.steps.affine import middle, rotation
from dlexp.transforms.steps.registry import affine_filter_of, colour_of, library_of, plans

_TOP_LEVEL = 10.0
_SIGNED: dict[str, Callable[[Any], float]] = {
    "_rotate_level_to_arg": lambda hparams: 30.0,
    "_shear_level_to_arg": lambda hparams: 0.3,
    "_translate_abs_level_to_arg": lambda hparams: float(hparams["translate_const"]),
    "_translate_rel_level_to_arg": lambda hparams: hparams.get("translate_pct", 0.45),
    "_enhance_increasing_level_to_arg": lambda hparams: 0.9,
}
"""timm's level functions that draw a random sign, each with its magnitude at the top level. The
other level functions draw nothing, so the plan calls them directly."""
_MATRICES: dict[str, Callable[[Picture, float], tuple[float, ...]]] = {
    "rotate": lambda picture, degrees: rotation(degrees, middle(picture)),
    "shear_x": lambda picture, slope: (1, slope, 0, 0, 1, 0),
    "shear_y": lambda picture, slope: (1, 0, 0, slope, 1, 0),
    "translate_x_abs": lambda picture, pixels: (1, 0, pixels, 0, 1, 0),
    "translate_y_abs": lambda picture, pixels: (1, 0, 0, 0, 1, pixels),
    "translate_x_rel": lambda picture, share: (1, 0, share * picture.width, 0, 1, 0),
    "translate_y_rel": lambda picture, share: (1, 0, 0, 0, 1, share * picture.height),
}
_OPERATIONS: dict[str, Callable[[float, Any], ops.Operation]] = {
    "auto_contrast": lambda _, random: ops.Autocontrast(),
    "equalize": lambda _, random: ops.Equalize(),
    "invert": lambda _, random: ops.Solarize(0),
    "solarize": lambda threshold, random: ops.Solarize(threshold),
    "solarize_add": lambda addend, random: ops.SolarizeAdd(128, int(addend)),
    "posterize": lambda bits, random: ops.Posterize(min(max(int(bits), 0), 8)),
    "brightness": lambda factor, random: ops.Brightness(factor),
    "contrast": lambda factor, random: ops.Contrast(factor),
    "color": lambda factor, random: ops.Saturation(factor),
    "sharpness": lambda factor, random: ops.Sharpness(factor),
    "desaturate": lambda share, random: ops.Saturation(min(1.0, max(0.0, 1.0 - share))),
    "gaussian_blur": lambda sigma, random: ops.BoxBlur(sigma),
    "gaussian_blur_rand": lambda most, random: ops.BoxBlur(random.uniform(0.1, 2.0 * most)),
}


def _name(function: Any) -> str:
    function = getattr(function, "func", function)  # unwrap a `functools.partial`
    if library_of(function) != "timm":
        raise Unsupported
    return str(function.__name__)


def _amount(step: Any, level_function: str, random: Any) -> float:
    """Draw the argument that timm would pass to the step's augmentation function."""
    level = step.magnitude
    if step.magnitude_std == math.inf:
        level = random.uniform(0, level)
    elif step.magnitude_std > 0:
        level = random.gauss(level, step.magnitude_std)
    level = max(0.0, min(level, step.magnitude_max or _TOP_LEVEL))
    if level_function not in _SIGNED:
        return float(step.level_fn(level, step.hparams)[0]) if level_function else 0.0
    amount: float = level / _TOP_LEVEL * _SIGNED[level_function](step.hparams)
    if random.random() > 0.5:
        amount = -amount
    return max(0.1, 1.0 + amount) if "enhance" in level_function else amount


@plans("timm.AugmentOp", tolerance=1, seeds=4)
def augment_op(step: Any, picture: Picture, draws: Draws) -> None:
    name, random = _name(step.aug_fn), draws.python
    level_function = _name(step.level_fn) if step.level_fn else ""
    if name in _MATRICES:
        resample, fill = step.kwargs["resample"], step.kwargs["fillcolor"]
        several = isinstance(resample, list | tuple)
        kinds = [*map(affine_filter_of, resample if several else [resample])]
        if type(fill) is not tuple:  # Pillow would read a single number as packed RGB bytes
            raise Unsupported
        fill = colour_of(fill, picture)
    elif name not in _OPERATIONS:
        raise Unsupported
    if step.prob < 1.0 and random.random() > step.prob:
        return
    amount = _amount(step, level_function, random)
    if name in _MATRICES:
        kind = random.choice(kinds) if several else kinds[0]
        picture.affine(_MATRICES[name](picture, amount), kind, fill)
    else:
        picture.add(_OPERATIONS[name](amount, random))
