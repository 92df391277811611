"""The plan for the preset that `weights.transforms()` returns for torchvision's classifiers."""

from functools import lru_cache
from typing import Any

from dlexp.transforms.draws import Draws
from dlexp.transforms.picture import Picture, Unsupported
from dlexp.transforms.steps import conversion, crops
from dlexp.transforms.steps.registry import PlanFunction, plans


@lru_cache(maxsize=16)
def _steps(
    resize: Any, interpolation: Any, crop: Any, mean: Any, std: Any
) -> list[tuple[PlanFunction, Any]]:
    import torch
    from torchvision import transforms

    return [
        (crops.resize, transforms.Resize(resize, interpolation)),
        (crops.center_crop, transforms.CenterCrop(crop)),
        (conversion.to_tensor, transforms.PILToTensor()),
        (conversion.to_dtype, transforms.ConvertImageDtype(torch.float32)),
        (conversion.normalize, transforms.Normalize(mean, std)),
    ]


@plans("v1.ImageClassification", seeds=1)
def image_classification(step: Any, picture: Picture, draws: Draws) -> None:
    if picture.planes != 3:
        raise Unsupported
    resize, crop, mean, std = map(tuple, (step.resize_size, step.crop_size, step.mean, step.std))
    for plan, part in _steps(resize, step.interpolation, crop, mean, std):
        plan(part, picture, draws)
