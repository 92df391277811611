"""Plans for random erasing, whose patches are written over the finished tensor."""

import math
from typing import Any

import torch

from dlexp.imaging.ops import Patch
from dlexp.transforms.draws import Draws
from dlexp.transforms.picture import BYTES, ERASED, VALUES, Picture, Unsupported
from dlexp.transforms.steps.crops import ATTEMPTS, log_ratio
from dlexp.transforms.steps.registry import happens, plans

_TENSORS = (BYTES, VALUES, ERASED)


@plans("RandomErasing", _TENSORS)
def random_erasing(step: Any, picture: Picture, draws: Draws) -> None:
    value = [step.value] if isinstance(step.value, int | float) else step.value
    noisy = value is None or isinstance(value, str)
    if not (noisy or (isinstance(value, list | tuple) and len(value) in (1, picture.planes))):
        raise Unsupported
    if not happens(step, draws):
        return
    logarithms = log_ratio(step)
    for _ in range(ATTEMPTS):
        area = picture.width * picture.height * draws.between(step.scale[0], step.scale[1])
        aspect = draws.exp_between(*logarithms)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if height < picture.height and width < picture.width:
            if noisy:
                values = draws.noise((picture.planes, height, width), torch.float32)
            else:
                values = torch.tensor([[[float(level)]] for level in value])
            top = draws.below(picture.height - height + 1)
            picture.erase(Patch(top, draws.below(picture.width - width + 1), height, width, values))
            return


@plans("timm.RandomErasing", (VALUES, ERASED))
def timm_random_erasing(step: Any, picture: Picture, draws: Draws) -> None:
    if str(step.device) != "cpu" or not picture.dtype.is_floating_point:
        raise Unsupported
    random, count = draws.python, step.min_count
    if random.random() > step.probability:
        return
    if step.max_count != count:
        count = random.randint(count, step.max_count)
    for _ in range(count):
        for _ in range(ATTEMPTS):
            area = random.uniform(step.min_area, step.max_area) * (picture.width * picture.height)
            area, aspect = area / count, math.exp(random.uniform(*step.log_aspect_ratio))
            height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if height < picture.height and width < picture.width:
                top = random.randint(0, picture.height - height)
                left = random.randint(0, picture.width - width)
                values = _timm_values(step, picture, height, width, draws)
                picture.erase(Patch(top, left, height, width, values))
                break


def _timm_values(
    step: Any, picture: Picture, height: int, width: int, draws: Draws
) -> torch.Tensor:
    if step.per_pixel:
        return draws.noise((picture.planes, height, width), picture.dtype)
    if step.rand_color:
        return draws.noise((picture.planes, 1, 1), picture.dtype)
    return torch.zeros(1)
