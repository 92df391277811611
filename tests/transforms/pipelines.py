"""Random pipelines of all the steps that dlexp compiles, and random pictures for them."""

import io
import random

import numpy as np
import torch
from PIL import Image
from timm.data import auto_augment, random_erasing
from timm.data import transforms as timm_steps
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from dlexp.seeding import global_states, seed_globals

FILTERS = [Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC, Mode.LANCZOS, Mode.BOX, Mode.HAMMING]
PADDINGS = ["constant", "edge", "reflect", "symmetric"]


def size(rng):
    return rng.choice([rng.randint(1, 70), (rng.randint(1, 70), rng.randint(1, 70))])


def fill(rng):
    return rng.choice([0, 77, (1, 200, 90), 12.7])


def padding(rng):
    sides = rng.choice([3, (2, 5), (0, 1, 40, 3)])
    return {"padding": sides, "fill": fill(rng), "padding_mode": rng.choice(PADDINGS)}


def moving(rng):
    return {"interpolation": rng.choice(FILTERS[:3]), "fill": fill(rng)}


def hparams(rng):
    return rng.choice([None, {"translate_const": 9, "img_mean": (1, 2, 3), "interpolation": 3}])


GEOMETRY = [
    lambda t, rng: t.Resize(size(rng), rng.choice(FILTERS)),
    lambda t, rng: t.Resize(size(rng), rng.choice(FILTERS[1:3])),
    lambda t, rng: t.Resize(rng.randint(9, 40), max_size=41),
    lambda t, rng: t.RandomResizedCrop(size(rng), interpolation=rng.choice(FILTERS)),
    lambda t, rng: t.RandomResizedCrop(size(rng), (0.5, 1.2), (0.3, 0.9)),
    lambda t, rng: t.CenterCrop(size(rng)),
    lambda t, rng: t.RandomCrop(size(rng), pad_if_needed=rng.random() < 0.9, **padding(rng)),
    lambda t, rng: t.RandomCrop(size(rng), pad_if_needed=True),
    lambda t, rng: t.Pad(**padding(rng)),
    lambda t, rng: t.RandomHorizontalFlip(rng.random()),
    lambda t, rng: t.RandomVerticalFlip(),
]
COLOUR = [
    lambda t, rng: t.ColorJitter(0.9, 0.9, 0.9, 0.5),
    lambda t, rng: t.ColorJitter(rng.random(), saturation=(1, 3)),
    lambda t, rng: t.Grayscale(rng.choice([1, 3])),
    lambda t, rng: t.RandomGrayscale(0.5),
    lambda t, rng: t.RandomSolarize(rng.uniform(0, 255), 0.8),
    lambda t, rng: t.RandomInvert(),
    lambda t, rng: t.RandomPosterize(rng.randint(1, 8), 0.8),
    lambda t, rng: t.RandomAdjustSharpness(rng.uniform(0, 3), 0.8),
    lambda t, rng: t.RandomAutocontrast(0.8),
    lambda t, rng: t.RandomEqualize(0.8),
    lambda t, rng: v2.RGB(),
]
AUGMENT = [
    lambda t, rng: t.RandomRotation(180, center=rng.choice([None, (3, 4)]), **moving(rng)),
    lambda t, rng: t.RandomAffine(40, (0.2, 0.3), (0.5, 2), (-9, 20, 0, 30), **moving(rng)),
    lambda t, rng: t.RandomAffine(0, (0.2, 0.3), rng.choice([None, (0.5, 2)]), **moving(rng)),
    lambda t, rng: t.TrivialAugmentWide(**moving(rng)),
    lambda t, rng: t.RandAugment(3, rng.randint(0, 30), **moving(rng)),
    lambda t, rng: t.AutoAugment(rng.choice(list(v1.AutoAugmentPolicy)), **moving(rng)),
]
TIMM_POLICIES = ["rand-m9-mstd0.5-inc1", "rand-n4-m7-p1-mstd101", "rand-t3aw", "rand-tweights"]
TIMM = [
    lambda t, rng: timm_steps.RandomResizedCropAndInterpolation(
        size(rng), interpolation=rng.choice(["random", "bicubic"])
    ),
    lambda t, rng: timm_steps.CenterCropOrPad(size(rng), 9, rng.choice(PADDINGS)),
    lambda t, rng: auto_augment.rand_augment_transform(rng.choice(TIMM_POLICIES), hparams(rng)),
    lambda t, rng: auto_augment.auto_augment_transform(
        rng.choice(["v0", "originalr", "3a"]), hparams(rng)
    ),
    lambda t, rng: auto_augment.AugmentOp(
        rng.choice(list(auto_augment.NAME_TO_OP)), 1, rng.uniform(1, 10), hparams(rng)
    ),
]


def rotated(image):
    """An unknown step that draws."""
    return image.rotate(90 * random.randint(0, 3) + 90 * int(torch.randint(2, ())))


def on_images(rng, depth=0):
    t = rng.choice([v1, v2])
    if depth < 2 and rng.random() < 0.15:
        kind = rng.choice([t.Compose, t.RandomApply, t.RandomChoice, t.RandomOrder])
        return kind([on_images(rng, depth + 1) for _ in range(rng.randint(1, 3))])
    if rng.random() < 0.05:
        return rotated
    return rng.choice(GEOMETRY + COLOUR + AUGMENT + TIMM)(t, rng)


def on_tensors(rng):
    """From a Pillow image to the end."""
    t = rng.choice([v1, v2])
    dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64])
    on_bytes = [rng.choice(GEOMETRY + COLOUR)(t, rng) for _ in range(rng.randint(0, 2))]
    steps = rng.choice(
        [
            [v1.ToTensor()],
            [timm_steps.MaybeToTensor()],
            [t.PILToTensor(), *on_bytes, t.ConvertImageDtype(dtype)],
            [v2.ToImage(), *on_bytes, v2.ToDtype(dtype, scale=rng.random() < 0.8)],
        ]
    )
    later = [
        t.Normalize([rng.random()], [rng.uniform(0.1, 2)]),
        t.Normalize(torch.tensor([0.4, 0.5, 0.6]), (0.2, 0.3, 0.4)),
        t.RandomErasing(0.8, value=rng.choice([0, "random", (1, 2, 3)])),
        random_erasing.RandomErasing(
            0.8, mode=rng.choice(["const", "rand", "pixel"]), max_count=2, device="cpu"
        ),
        v2.ToPureTensor(),
        rng.choice(GEOMETRY)(t, rng),
    ]
    return steps + [step for step in later if rng.random() < 0.4]


def pipeline(rng):
    steps = [on_images(rng) for _ in range(rng.randint(1, 4))]
    return rng.choice([v1, v2]).Compose(steps + (on_tensors(rng) if rng.random() < 0.7 else []))


def picture(rng):
    """Return what the compiled transform gets, and a function for what the original does."""
    width, height = (rng.choice([1, 2, 15, 16, 17, 33, rng.randint(1, 150)]) for _ in "wh")
    coarse, low = rng.choice([1, 7]), rng.choice([0, 100])
    shape = (-(-height // coarse), -(-width // coarse), 3)
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(low, 256 - low, shape, np.uint8)
    image = Image.fromarray(pixels).resize((width, height))
    kind = rng.choice(["JPEG", "JPEG", "PNG", "PNG", "WEBP", None, None])
    modes = {"JPEG": ["RGB", "RGB", "L", "CMYK"], "WEBP": ["RGB", "RGBA"]}
    image = image.convert(rng.choice(modes.get(kind, ["RGB", "RGB", "L", "RGBA", "P", "LA", "1"])))
    if kind is None:
        return image, image.copy
    options = {"subsampling": rng.randint(0, 2), "progressive": rng.random() < 0.1}
    image.save(file := io.BytesIO(), kind, restart_marker_blocks=rng.choice([0, 2]), **options)
    return file.getvalue(), lambda: Image.open(io.BytesIO(file.getvalue())).convert("RGB")


def outcome(transform, given, seed):
    """The result or the error, and the state that the generators are left in."""
    seed_globals(seed)
    try:
        return transform(given), global_states()
    except Exception as error:
        return error, None


def as_tensor(value):
    return torch.from_numpy(np.array(value)) if isinstance(value, Image.Image) else value
