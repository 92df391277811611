"""libjpeg-turbo into a reused buffer, then one fused pass into the batch."""

import threading

import numpy as np
import simplejpeg
from PIL import Image

from dlexp.contracts import Bytes, Scope
from dlexp.datasets.images.decoder import Decoder
from dlexp.datasets.images.recipes import MEAN, STD, Recipe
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
        self._render(np.zeros((1, 1, 3), np.uint8), 0, 0, np.empty(self._shape, self._dtype))

    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        pixels = self._decode(data)
        # `fromarray` copies three-channel pixels, so the scratch buffer stays ours.
        return self.pass_to_pillow(data, scope) if pixels is None else Image.fromarray(pixels)

    def sample(self, data: Bytes, sample: int, scope: Scope) -> Array:
        pixels = self._decode(data)
        if pixels is None:
            pixels = np.array(self.pass_to_pillow(data, scope))
        out = scope.empty("image", self._shape, self._dtype)
        self._render(pixels, scope.epoch, sample, out[0])
        return out

    def _decode(self, data: Bytes) -> Array | None:
        """The pixels, valid until this thread's next call. None for anything but a sound JPEG."""
        if data[:2] != b"\xff\xd8":
            return None
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours not in _COLOUR_SPACES:
                return None
            self.check_size(width, height)
            pixels: Array = simplejpeg.decode_jpeg(data, buffer=self._buffer(height * width * 3))
        except (ValueError, KeyError):  # KeyError: a subsampling that simplejpeg has no name for
            return None
        return pixels

    def _buffer(self, size: int) -> Array | None:
        if size > _SCRATCH_BYTES:
            return None
        if not hasattr(self._scratch, "buffer"):
            self._scratch.buffer = np.empty(_SCRATCH_BYTES, np.uint8)
        buffer: Array = self._scratch.buffer
        return buffer

    def _render(self, pixels: Array, epoch: int, sample: int, out: Array) -> None:
        across, down, flip = self.recipe.view(pixels.shape[1], pixels.shape[0], epoch, sample)
        # Plain tuples: numba dispatches on named ones through slow Python code.
        resample(pixels, tuple(across), tuple(down), flip, self._gain, self._bias, out)


def compile_kernels() -> None:
    """Fill numba's cache on disk, which saves the first run a few seconds."""
    for normalise in (True, False):
        TurboDecoder(Recipe(train=False, resize=8, crop=8, normalise=normalise, seed=0), 1)
