"""Decode the crop's window into a reused buffer, then one fused pass into the batch."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import simplejpeg
from PIL import Image

from dlexp.contracts import Bytes, Scope
from dlexp.datasets.images.decoder import Decoder
from dlexp.datasets.images.jpeg.render import AT_ONCE, render
from dlexp.datasets.images.recipes import Recipe, geometry
from dlexp.datasets.images.resample import normalise, resample
from dlexp.index import Array

PASSED_TO_LIBJPEG = "passed_to_libjpeg"
_SCRATCH_BYTES = 160_000_000  # for 24 megapixels; only the part that images have needed is resident
_COLOUR_SPACES = {"YCbCr", "Gray", "RGB"}  # CMYK is converted differently from Pillow
_NOTHING = np.frombuffer(b"", np.uint8)


class TurboDecoder(Decoder):
    def __init__(self, recipe: Recipe, max_pixels: int) -> None:
        super().__init__(recipe, max_pixels)
        self._idle: deque[Array] = deque()
        self._affine = recipe.affine
        self._dtype = np.dtype(np.float32 if recipe.normalise else np.uint8)
        self._shape = (3, recipe.crop, recipe.crop)
        out = np.empty((1, *self._shape), self._dtype)
        self._render([b""], np.zeros(1, np.int64), 0, out)  # compiles, during start-up
        self._resample(np.zeros((1, 1, 3), np.uint8), 0, 0, out[0])
        normalise(np.zeros((3, 0), np.uint8), self._affine, out.reshape(3, -1))

    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        pixels = self._with_libjpeg(data)
        return self.pass_to_pillow(data, scope) if pixels is None else Image.fromarray(pixels)

    def sample(self, data: Bytes, sample: int, scope: Scope) -> Array:
        return self.samples([data], np.array([sample]), scope)

    def samples(self, files: Sequence[Bytes], ids: Array, scope: Scope) -> Array:
        out, declined = scope.empty("image", self._shape, self._dtype), 0
        for at in range(0, len(files), AT_ONCE):
            part = slice(at, at + AT_ONCE)
            declined |= self._render(files[part], ids[part], scope.epoch, out[part]) << at
        for n in range(declined.bit_length()):
            if declined >> n & 1:
                if (pixels := self._with_libjpeg(files[n])) is None:
                    pixels = np.array(self.pass_to_pillow(files[n], scope))
                else:
                    scope.tally.counts[PASSED_TO_LIBJPEG] += 1
                self._resample(pixels, int(ids[n]), scope.epoch, out[n])
        return out

    def from_pixels(self, pixels: Array, sample: int, scope: Scope) -> Array:
        out = scope.empty("image", self._shape, self._dtype)
        self._resample(pixels, sample, scope.epoch, out[0])
        return out

    def from_crop(self, crop: Array, scope: Scope) -> Array:
        out = scope.empty("image", self._shape, self._dtype)
        normalise(crop.reshape(3, -1), self._affine, out.reshape(3, -1))
        return out

    def _render(self, files: Sequence[Bytes], ids: Array, epoch: int, out: Array) -> int:
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = np.empty(_SCRATCH_BYTES, np.uint8)
        # Read-only all, since a tuple of mixed arrays would be another type to numba.
        arrays = [np.frombuffer(f if type(f) is bytes else f.toreadonly(), np.uint8) for f in files]  # type: ignore[union-attr]
        padded = (*arrays, *[_NOTHING] * (AT_ONCE - len(arrays)))
        recipe, limit = self.recipe.numbers(epoch), min(self.max_pixels, 2**32)
        declined: int = render(padded, ids, recipe, limit, self._affine, scratch, out)
        self._idle.append(scratch)
        return declined

    def _resample(self, pixels: Array, sample: int, epoch: int, out: Array) -> None:
        view = geometry(self.recipe.numbers(epoch), sample, pixels.shape[1], pixels.shape[0])
        resample(pixels, *view, self._affine, out)

    def _with_libjpeg(self, data: Bytes) -> Array | None:
        """None for a file that has any flaw, or that is Pillow's to decode."""
        if data[:2] != b"\xff\xd8":
            return None
        self.header(data)  # Pillow refuses some metadata that libjpeg never looks at
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            self.check_size(width, height)
            return (
                simplejpeg.decode_jpeg(data)
                if colours in _COLOUR_SPACES and width * height
                else None
            )
        except (ValueError, KeyError):  # KeyError: a subsampling that simplejpeg has no name for
            return None


def compile_kernels() -> None:
    """Fill numba's cache on disk, which saves the first run some seconds."""
    for floats in (True, False):
        TurboDecoder(Recipe(train=False, resize=8, crop=8, normalise=floats, seed=0), 1)
