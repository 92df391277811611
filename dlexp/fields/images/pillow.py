"""The decoder `pillow`, which runs the same operations as a script that uses `ImageFolder`.

It calls Pillow and torch directly, because importing torchvision takes seconds.
"""

import numpy as np
import torch
from PIL import Image

from dlexp.contracts import Bytes, Scope
from dlexp.fields.images.decoder import Decoder
from dlexp.fields.images.pillow_settings import pillow_settings
from dlexp.fields.images.recipes import MEAN, STD, View
from dlexp.index import Array

MAX_RESIZED_PIXELS = 16_000_000
"""Above this size only the crop is resized. A whole 1 x 60,000 picture would grow to 12 GB."""
_MEAN, _STD = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))


class PillowDecoder(Decoder):
    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        return self.with_pillow(data)

    def sample(self, data: Bytes, sample: int, scope: Scope) -> torch.Tensor:
        return self.finish(self.with_pillow(data), sample, scope.epoch)

    def finish(self, image: Image.Image, sample: int, epoch: int) -> torch.Tensor:
        """Resize, crop and normalise a decoded image, and return it as 1 x 3 x crop x crop."""
        with pillow_settings(self.max_pixels):  # Pillow checks the size of a crop too
            image = _render(image, self.recipe.view(*image.size, epoch, sample), self.recipe.crop)
        return self._normalised(torch.from_numpy(np.array(image)).permute(2, 0, 1))

    def from_pixels(self, pixels: Array, sample: int, scope: Scope) -> torch.Tensor:
        return self.finish(Image.fromarray(pixels), sample, scope.epoch)

    def from_crop(self, crop: Array, scope: Scope) -> torch.Tensor:
        return self._normalised(torch.tensor(crop[0]))

    def _normalised(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.recipe.normalise:  # the operations of `ToTensor` and `Normalize`
            tensor = tensor.contiguous().to(torch.float32).div(255).clone().sub_(_MEAN).div_(_STD)
        return tensor[None]


def _render(image: Image.Image, view: View, size: int) -> Image.Image:
    """Crop, resize and flip the picture as the view says, to `size` x `size` pixels."""
    x, y, flip = view
    if (x.length, y.length) != image.size:
        image = image.crop((x.start, y.start, x.start + x.length, y.start + y.length))
    window = (x.origin, y.origin, x.origin + size, y.origin + size)
    if x.resized * y.resized > MAX_RESIZED_PIXELS:
        box = [edge * s.length / s.resized for edge, s in zip(window, (x, y, x, y), strict=True)]
        image = image.resize(
            (size, size), Image.Resampling.BILINEAR, (box[0], box[1], box[2], box[3])
        )
    else:
        image = image.resize((x.resized, y.resized), Image.Resampling.BILINEAR)
        if image.size != (size, size):
            image = image.crop(window)
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image
