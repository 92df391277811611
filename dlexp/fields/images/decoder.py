"""What the decoders share. Pillow defines the right pixels for all of them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from dlexp.contracts import Bytes, Scope
from dlexp.fields.images.formats import why_unidentified
from dlexp.fields.images.pillow_settings import pillow_settings
from dlexp.fields.images.recipes import Recipe
from dlexp.imaging.inputs import LONG_SIDE, InputImage
from dlexp.index import Array

PASSED_TO_PILLOW = "passed_to_pillow"
_THINNEST = 64


class BadImage(Exception):
    """The reason why some bytes are no usable image. The caller knows the key."""


class Decoder(ABC):
    gil_share = 0.25
    """About how much of a sample's time holds the GIL."""

    def __init__(self, recipe: Recipe, max_pixels: int) -> None:
        self.recipe = recipe
        self.max_pixels = max_pixels

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker sets itself up anew."""
        return type(self), (self.recipe, self.max_pixels)

    @abstractmethod
    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        """The whole picture as RGB, for a user's transform."""

    def sources(self, files: Sequence[Bytes], scope: Scope) -> Iterator[InputImage]:
        """Yield each file as a compiled transform takes it."""
        return (InputImage.of_pixels(np.asarray(self.image(data, scope))) for data in files)

    @abstractmethod
    def sample(self, data: Bytes, sample: int, scope: Scope) -> Any:
        """The picture after the recipe, as 1 x 3 x crop x crop."""

    def samples(self, files: Sequence[Bytes], ids: Array, scope: Scope) -> Any:
        rows = [self.sample(data, n, scope) for data, n in zip(files, ids.tolist(), strict=True)]
        if len(rows) == 1:
            return rows[0]
        out = scope.empty("image", tuple(rows[0].shape[1:]), rows[0].numpy().dtype)
        return np.concatenate([row.numpy() for row in rows], out=out)

    @abstractmethod
    def from_pixels(self, pixels: Array, sample: int, scope: Scope) -> Any:
        """`sample`, from the whole decoded picture."""

    @abstractmethod
    def from_crop(self, crop: Array, scope: Scope) -> Any:
        """`sample`, from what it gives with no normalising. The result is a copy."""

    def from_all_pixels(self, pictures: Sequence[Array], ids: Array, scope: Scope) -> Array | None:
        """`from_pixels` for several at once, in the scope's memory. None if that gains nothing."""
        return None

    def from_crops(self, crops: Sequence[Array], scope: Scope) -> Array | None:
        """The same for `from_crop`."""
        return None

    def header(self, data: Bytes) -> Image.Image:
        """Find the format by content and check the size, without decoding."""
        try:
            with pillow_settings(self.max_pixels):
                image = Image.open(io.BytesIO(data))
        except UnidentifiedImageError:
            with pillow_settings(self.max_pixels):
                raise BadImage(why_unidentified(data)) from None
        except Image.DecompressionBombError:
            raise BadImage(self._too_large("its header claims too many pixels")) from None
        except Exception as error:  # Pillow's plugins raise every kind on damaged input
            raise BadImage(str(error)) from None
        self.check_size(*image.size)
        return image

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise BadImage(self._too_large(f"its header claims {width} x {height} pixels"))
        # Decoding and resizing take memory for each row and column, however few pixels those have.
        if (side := max(width, height)) > LONG_SIDE and side * _THINNEST > self.max_pixels:
            claim = f"its {width} x {height} pixels take the memory of {side * _THINNEST}"
            raise BadImage(self._too_large(claim))

    def _too_large(self, claim: str) -> str:
        return f"{claim}, over dataset.max_pixels={self.max_pixels}"

    def with_pillow(self, data: Bytes) -> Image.Image:
        image = self.header(data)
        try:
            with pillow_settings(self.max_pixels):
                return image.convert("RGB")
        except MemoryError:
            raise
        except Exception as error:
            raise BadImage(str(error)) from None

    def pass_to_pillow(self, data: Bytes, scope: Scope) -> Image.Image:
        image = self.with_pillow(data)
        scope.tally.counts[PASSED_TO_PILLOW] += 1
        return image
