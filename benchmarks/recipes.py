"""Transforms that people train with, written with their own libraries. It imports no dlexp."""

import random

import torch
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _floats():
    return [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def evaluation():
    return v2.Compose([v2.Resize(256), v2.CenterCrop(224), *_floats()])


def crop_and_flip():
    return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *_floats()])


def reference():
    """torchvision's recipe for its IMAGENET1K_V2 weights, at 224 pixels."""
    augment = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    crops = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    return v2.Compose([*crops, augment, *_floats(), v2.RandomErasing(0.1)])


def timm_training():
    import timm.data

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return timm.data.create_transform(224, is_training=True, interpolation="bicubic", **options)


def timm_evaluation():
    import timm.data

    return timm.data.create_transform(224, interpolation="bicubic")


def simclr():
    """Two views."""
    jitter = v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
    blur = v2.RandomApply([v2.GaussianBlur(23)], 0.5)
    crops = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    return [v2.Compose([*crops, jitter, v2.RandomGrayscale(0.2), blur, *_floats()])] * 2


def cifar():
    return v2.Compose([v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), *_floats()])


def _speckle(image):
    pixels = image.load()
    for _ in range(6000):
        pixels[random.randrange(image.width), random.randrange(image.height)] = (0, 0, 0)
    return image


def pure_python():
    """Nothing of it is compiled, and most of its time holds the GIL."""
    return _Opaque(crop_and_flip())


class _Opaque:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, image):
        return self.inner(_speckle(image))


def with_a_lambda():
    """The reference recipe, with one step in the middle that runs as it is."""
    steps = reference().transforms
    return v2.Compose([*steps[:2], v2.Lambda(_as_rgb), *steps[2:]])


def _as_rgb(image):
    return image.convert("RGB")


def with_python_steps():
    """The reference recipe, with two steps in the middle that run as they are and hold the GIL."""
    steps = reference().transforms
    return v2.Compose([*steps[:2], v2.Lambda(_as_rgb), v2.Lambda(_speckle), *steps[2:]])
