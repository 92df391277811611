"""libjpeg-turbo into a reused buffer, then one fused pass into the batch."""

import threading

import numpy as np
import simplejpeg
from PIL import Image

from dlexp.contracts import Bytes, Scope
from dlexp.datasets.images.decoder import Decoder
from dlexp.datasets.images.jpeg import decode_top
from dlexp.datasets.images.recipes import MEAN, STD, Recipe, View
from dlexp.datasets.images.resample import resample
from dlexp.index import Array

_SCRATCH_BYTES = 48_000_000  # per thread; only the part that images have needed is resident
_COLOUR_SPACES = {"YCbCr", "Gray", "RGB"}  # CMYK is converted differently from Pillow


class TurboDecoder(Decoder):
    def __init__(self, recipe: Recipe, max_pixels: int) -> None:
        super().__init__(recipe, max_pixels)
        self._scratch = threading.local()
        mean, std = (MEAN, STD) if recipe.normalise else ((0.0,) * 3, (1 / 255,) * 3)
        self._gain = (1 / 255 / np.array(std)).astype(np.float32)
        self._bias = (-np.array(mean) / std).astype(np.float32)
        self._dtype = np.dtype(np.float32 if recipe.normalise else np.uint8)
        self._shape = (3, recipe.crop, recipe.crop)
        # Compile now, during start-up.
        pixel, out = np.zeros((1, 1, 3), np.uint8), np.empty(self._shape, self._dtype)
        self._render(pixel, recipe.view(1, 1, 0, 0), out)

    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        size = self._jpeg_size(data)
        pixels = None if size is None else self._decode(data, *size, rows=size[1])
        # `fromarray` copies three-channel pixels, so the scratch buffer stays ours.
        return self.pass_to_pillow(data, scope) if pixels is None else Image.fromarray(pixels)

    def sample(self, data: Bytes, sample: int, scope: Scope) -> Array:
        pixels = None
        if size := self._jpeg_size(data):
            view = self.recipe.view(*size, scope.epoch, sample)
            pixels = self._decode(data, *size, rows=view.down.reach(self.recipe.crop))
        if pixels is None:
            pixels = np.array(self.pass_to_pillow(data, scope))
            view = self.recipe.view(pixels.shape[1], pixels.shape[0], scope.epoch, sample)
        out = scope.empty("image", self._shape, self._dtype)
        self._render(pixels, view, out[0])
        return out

    def _jpeg_size(self, data: Bytes) -> tuple[int, int] | None:
        """Width and height, or None for a file that is Pillow's to decode."""
        if data[:2] != b"\xff\xd8":
            return None
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        except (ValueError, KeyError):  # KeyError: a subsampling that simplejpeg has no name for
            return None
        self.check_size(width, height)
        return (width, height) if colours in _COLOUR_SPACES and min(width, height) > 0 else None

    def _decode(self, data: Bytes, width: int, height: int, rows: int) -> Array | None:
        """The pixels, valid until this thread's next call. None if the file has any flaw."""
        if not hasattr(self._scratch, "buffer"):
            self._scratch.buffer = np.empty(_SCRATCH_BYTES, np.uint8)
        size = width * height * 3
        buffer = self._scratch.buffer if size <= _SCRATCH_BYTES else np.empty(size, np.uint8)
        try:
            return decode_top(data, height, width, rows, buffer)
        except ValueError:
            return None

    def _render(self, pixels: Array, view: View, out: Array) -> None:
        # Plain tuples: numba dispatches on named ones through slow Python code.
        across, down = tuple(view.across), tuple(view.down)
        resample(pixels, across, down, view.flip, self._gain, self._bias, out)


def compile_kernels() -> None:
    """Fill numba's cache on disk, which saves the first run a few seconds."""
    for normalise in (True, False):
        TurboDecoder(Recipe(train=False, resize=8, crop=8, normalise=normalise, seed=0), 1)
