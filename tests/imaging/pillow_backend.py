"""A second back end, in Pillow and torch, which uses neither the kernels nor any address."""

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms import functional

from dlexp.imaging import ops
from dlexp.imaging.inputs import InputImage


class PillowBackend:
    def __init__(self):
        self.seen = set()
        """The types of all operations that it has run."""

    def open(self, files, opener):
        return (
            InputImage.of_pixels(np.asarray(opener.image(data)), data, opener) for data in files
        )

    def run(self, programs, outputs):
        for number, program in enumerate(programs):
            image = load(program.input)
            for operation in program.operations:
                self.seen.add(type(operation))
                image = apply(operation, image)
            row, view = divmod(number, len(outputs))
            output = torch.as_tensor(outputs[view])
            output = output.view(-1, *output.shape[-3:])[row]
            for plane, levels in enumerate(functional.pil_to_tensor(image)[: len(output)]):
                if program.table is None:
                    output[plane] = levels
                else:
                    output[plane] = torch.as_tensor(program.table[plane]).ravel()[levels.long()]
            for top, left, height, width, values in program.patches:
                output[:, top : top + height, left : left + width] = values


def load(image):
    if image.pixels is None:
        return image.opener.image(image.data)
    pixels = image.pixels.transpose(1, 2, 0) if image.planar else image.pixels
    return Image.fromarray(pixels).convert("RGB")


def apply(operation, image):
    match operation:
        case ops.Frame():
            return frame(image, *operation)
        case ops.Resize():
            return resize(image, *operation)
        case ops.Affine(width, height, matrix, kind, fill):
            return image.transform((width, height), Image.AFFINE, matrix, kind, fillcolor=fill)
        case ops.Mirror():
            return ImageOps.mirror(image)
        case ops.UpsideDown():
            return ImageOps.flip(image)
        case ops.Brightness(factor):
            return ImageEnhance.Brightness(image).enhance(factor)
        case ops.Contrast(factor):
            return ImageEnhance.Contrast(image).enhance(factor)
        case ops.Saturation(factor):
            return ImageEnhance.Color(image).enhance(factor)
        case ops.Sharpness(factor):
            return ImageEnhance.Sharpness(image).enhance(factor)
        case ops.Hue(steps):
            hue, *others = image.convert("HSV").split()
            turned = hue.point(lambda level: (level + steps) % 256)
            return Image.merge("HSV", [turned, *others]).convert("RGB")
        case ops.Posterize(bits):
            return image.point(lambda level: level >> (8 - bits) << (8 - bits))
        case ops.Solarize(threshold):
            return ImageOps.solarize(image, threshold)
        case ops.SolarizeAdd(threshold, addend):
            return image.point(lambda n: min(n + addend, 255) if n < threshold else n)
        case ops.Autocontrast():
            return ImageOps.autocontrast(image)
        case ops.Equalize():
            return ImageOps.equalize(image)
        case ops.GaussianBlur(sigma, width, height):
            return functional.gaussian_blur(image, [width, height], sigma)
        case ops.BoxBlur(sigma):
            return image.filter(ImageFilter.GaussianBlur(sigma))
    raise NotImplementedError(operation)


def frame(image, width, height, left, top, padding, fill):
    margin = max(0, -left, -top, left + width - image.width, top + height - image.height)
    planes = []
    for band, level in zip(image.split(), fill, strict=True):
        options = {"constant_values": level} if padding == ops.Padding.CONSTANT else {}
        padded = np.pad(band, margin, padding.name.lower(), **options)
        planes.append(padded[margin + top :, margin + left :][:height, :width])
    return Image.fromarray(np.dstack(planes))


def resize(image, width, height, across, down, kind, arithmetic):
    (left, old_width, new_width, x), (top, old_height, new_height, y) = across, down
    image = image.crop((left, top, left + old_width, top + old_height))
    if arithmetic == ops.Arithmetic.AS_TORCH:
        tensor = functional.pil_to_tensor(image)[None]
        tensor = torch.nn.functional.interpolate(
            tensor, (new_height, new_width), mode=kind.name.lower(), antialias=True
        )
        image = functional.to_pil_image(tensor[0])
    else:
        down_first = arithmetic == ops.Arithmetic.DOWN_FIRST
        half_way = (old_width, new_height) if down_first else (new_width, old_height)
        image = image.resize(half_way, kind).resize((new_width, new_height), kind)
    return image.crop((x, y, x + width, y + height))
