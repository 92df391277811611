"""The decoder `libjpeg`: libjpeg-turbo or libwebp decodes, and Pillow applies the recipe.

It uses none of dlexp's kernels, so it also runs where those do not compile.
"""

import torch
from PIL import Image

from dlexp.contracts import Bytes, Scope
from dlexp.fields.images.pillow import PillowDecoder
from dlexp.imaging import libraries


class LibjpegDecoder(PillowDecoder):
    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        pixels = libraries.decode(data, self.header(data))
        return self.pass_to_pillow(data, scope) if pixels is None else Image.fromarray(pixels)

    def sample(self, data: Bytes, sample: int, scope: Scope) -> torch.Tensor:
        return self.finish(self.image(data, scope), sample, scope.epoch)
