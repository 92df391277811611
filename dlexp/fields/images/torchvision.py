"""The decoder `torchvision`: `decode_image`, then the v2 transforms on uint8 tensors."""

import torch
from PIL import Image
from torchvision import io
from torchvision.transforms.v2 import functional

from dlexp.contracts import Bytes, Scope
from dlexp.errors import UsageError
from dlexp.fields.images.pillow import MAX_RESIZED_PIXELS, PillowDecoder
from dlexp.fields.images.recipes import MEAN, STD
from dlexp.runtime import process_state

if not hasattr(io, "decode_image"):
    raise UsageError(
        "dataset.decoder=torchvision needs decode_image, which this torchvision no longer has. "
        "Use dataset.decoder=pillow, or install torchvision<0.30."
    )

# torchvision refuses other kinds of file, or gives other pixels than Pillow for some of them.
_FORMATS = {"JPEG", "PNG", "WEBP"}
_MODES = {"RGB", "L"}


class TorchvisionDecoder(PillowDecoder):
    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        pixels = self._decode(data, self.header(data))
        if pixels is None:
            return self.pass_to_pillow(data, scope)
        return Image.fromarray(pixels.permute(1, 2, 0).numpy())

    def sample(self, data: Bytes, sample: int, scope: Scope) -> torch.Tensor:
        header = self.header(data)
        x, y, flip = self.recipe.view(*header.size, scope.epoch, sample)
        pixels = self._decode(data, header) if x.resized * y.resized <= MAX_RESIZED_PIXELS else None
        if pixels is None:
            return self.finish(self.pass_to_pillow(data, scope), sample, scope.epoch)
        size = self.recipe.crop
        tensor: torch.Tensor = functional.resized_crop(
            pixels, y.start, x.start, y.length, x.length, [y.resized, x.resized], antialias=True
        )
        tensor = functional.crop(tensor, y.origin, x.origin, size, size)
        if flip:
            tensor = functional.horizontal_flip(tensor)
        tensor = tensor.contiguous()
        if self.recipe.normalise:
            tensor = functional.to_dtype(tensor, torch.float32, scale=True)
            tensor = functional.normalize(tensor, MEAN, STD, inplace=True)
        return tensor[None]

    def _decode(self, data: Bytes, header: Image.Image) -> torch.Tensor | None:
        """Return the pixels as 3 x H x W, or None for a file that Pillow has to decode."""
        if header.format not in _FORMATS or header.mode not in _MODES:
            return None
        try:
            encoded = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            with process_state.ignoring("The image decoding .* deprecated", "torchvision"):
                pixels: torch.Tensor = io.decode_image(encoded, io.ImageReadMode.RGB)
        except RuntimeError:
            return None
        return pixels if pixels.dtype == torch.uint8 and pixels.ndim == 3 else None
