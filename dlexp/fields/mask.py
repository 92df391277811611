"""The kinds `mask` and `depth`: per-pixel targets, cropped and flipped with their image."""

from typing import Any

import numpy as np
import torch
from PIL import ExifTags, ImageOps

from dlexp.contracts import Batch, Rows, Scope
from dlexp.errors import DlexpError, Unsupported, UsageError
from dlexp.fields.base import Kind, Setting, Values, as_bytes
from dlexp.fields.image import may_have_orientation, picture_of
from dlexp.fields.images.decoder import BadImage
from dlexp.fields.images.depth import stored_values
from dlexp.fields.images.pillow import PillowDecoder
from dlexp.fields.images.pillow_settings import pillow_settings
from dlexp.fields.images.recipes import Recipe
from dlexp.fields.numbers import as_array
from dlexp.index import Array
from dlexp.tally import Tally

Size = tuple[int, int]
"""A width and a height."""
_NUMPY_STARTS = (b"\x93N", b"PK")
_QUARTER_TURNS = range(5, 9)  # the EXIF orientations that swap width and height


class Mask(Kind):
    """Gives `NAME` as (batch, crop, crop), or with an axis of channels after the batch's.

    Whole numbers become int64, which losses take as classes. Floats keep their type. The recipe's
    geometry depends only on the sample and the picture's size, so this kind reads the picture's
    header and needs nothing from the kind that decodes it.
    """

    task_rows = 8
    keeps_decoded = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        options, facts = setting.options, setting.facts
        if options.transform:
            raise UsageError(
                f"The field {self.name} cannot follow the draws of dataset.transform. Use "
                "dataset.recipe, or transform the picture and its mask together in dataset.decode."
            )
        is_training, seed = options.recipe == "train", setting.context.seed
        self._recipe = Recipe(is_training, options.resize, options.crop, False, seed)
        self._decoder = PillowDecoder(self._recipe, options.max_pixels)
        self._pictures = [name for name, _, kind in facts["fields"] if kind == "image"]
        self._turned = facts.get("exif", ())
        self.needs = (self.name, *self._pictures)
        self.sample_bytes = 8 * options.crop**2

    def rows(self, values: Values, ids: Array, scope: Scope) -> Rows:
        return self.finish(self._whole(values, ids), ids, scope)

    def keep(self, values: Values, ids: Array, scope: Scope) -> tuple[Any, int]:
        kept = [(pixels.copy(), size) for pixels, size in self._whole(values, ids)]
        return kept, sum(pixels.nbytes for pixels, _ in kept)

    def finish(self, kept: Any, ids: Array, scope: Scope) -> Rows:
        crops = []
        for (pixels, size), sample in zip(kept, ids.tolist(), strict=True):
            view = self._recipe.view(size[0], size[1], scope.epoch, sample)
            crops.append(self._recipe.apply_nearest(_stretched(pixels, size), view, size))
        return {self.name: self.each(self._typed, crops, ids)}

    def _typed(self, crop: Array) -> Array:
        return crop if crop.dtype.kind == "f" else crop.astype(np.int64)

    def _whole(self, values: Values, ids: Array) -> list[tuple[Array, Size]]:
        """Return each sample's uncropped mask, channels first, with the size of its image."""
        samples = list(zip(*(values[name] for name in self.needs), strict=True))
        return self.each(self._with_size, samples, ids)

    def _with_size(self, sample: tuple[Any, ...]) -> tuple[Array, Size]:
        pixels = self.decode(sample[0])
        own = pixels.shape[-1], pixels.shape[-2]
        found = map(self._size_of, self._pictures, sample[1:])
        sizes = [size for size in found if size]
        if not sizes or own in sizes:
            return pixels, own
        for width, height in sizes:
            if abs(own[0] * height - own[1] * width) <= max(width, height, *own):
                return pixels, (width, height)  # The proportions agree to within a pixel.
        raise Unsupported(
            f"it is {own[0]} x {own[1]}, and its picture is {sizes[0][0]} x {sizes[0][1]}, so "
            "they cannot share a crop. To align them yourself, use dataset.decode"
        )

    def decode(self, value: Any) -> Array:
        """Return the whole mask, from a picture, a NumPy file or a table's array."""
        if isinstance(value, np.ndarray | list) or as_bytes(value)[:2] in _NUMPY_STARTS:
            pixels = as_array(value, self.setting.options.max_file_mb)
            if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind == "c":
                raise Unsupported(f"it is {pixels.dtype} {pixels.shape}. Use the kind array")
            if pixels.ndim == 3 and pixels.shape[2] < pixels.shape[0]:
                pixels = pixels.transpose(2, 0, 1)
            return pixels[0] if pixels.shape[:-2] == (1,) else pixels
        try:
            with pillow_settings(self._decoder.max_pixels):
                pixels = self._pixels_of(value)
        except (Unsupported, MemoryError):
            raise
        except Exception as error:  # Pillow's plugins raise errors of every type on damaged input.
            raise ValueError(error) from None
        return pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels

    def _pixels_of(self, file: Any) -> Array:
        picture, mode = self._decoder.header(file), self.declared.get("mode")
        if self.name in self._turned and picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            picture = ImageOps.exif_transpose(picture)
        if mode and mode != picture.mode:
            picture = picture.convert(mode)
        return stored_values(picture, file)

    def _size_of(self, name: str, value: Any) -> Size | None:
        """Return an image's size, or None if it is bad. The image's own kind reports the error."""
        try:
            if isinstance(value, np.ndarray):
                return picture_of(value).size
            picture = self._decoder.header(as_bytes(value))
            may_turn = name in self._turned and may_have_orientation(value)
            if may_turn and picture.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
                return picture.height, picture.width
        except (BadImage, OSError, SyntaxError, ValueError):
            return None
        return picture.size

    def collate(self, batch: Batch, tally: Tally) -> None:
        crops = batch[self.name]
        for crop, sample in zip(crops, batch["id"].tolist(), strict=True):
            if crop.shape != crops[0].shape:
                first = self.setting.place(int(batch["id"][0]))
                raise DlexpError(
                    f"{self.name} has other channels in {self.setting.place(sample)} than in "
                    f"{first}, so they cannot share a batch. Save all of them in one mode."
                )
        batch[self.name] = torch.from_numpy(np.stack(crops))


class Depth(Mask):
    """Crops as `Mask` does, but converts integers to float32, without scaling them."""

    def _typed(self, crop: Array) -> Array:
        if crop.dtype.kind == "f":
            return crop
        floats = crop.astype(np.float32)
        if crop.itemsize > 2 and (floats != crop).any():
            raise Unsupported("float32 would round its values. The kind mask gives them as int64")
        return floats


def _stretched(pixels: Array, size: Size) -> Array:
    """Resize to the picture's size by taking the nearest value, as for a depth map of half size."""
    for axis, length in zip((-1, -2), size, strict=True):
        if (stored := pixels.shape[axis]) != length:
            pixels = pixels.take((2 * np.arange(length) + 1) * stored // (2 * length), axis)
    return pixels
