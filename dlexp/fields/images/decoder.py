"""The base class of the image decoders. Pillow defines the right pixels for all of them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from dlexp.contracts import Bytes, Scope
from dlexp.errors import Unsupported
from dlexp.fields.images.depth import PixelRange, to_8_bits
from dlexp.fields.images.formats import why_unidentified
from dlexp.fields.images.pillow_settings import pillow_settings
from dlexp.fields.images.recipes import Recipe
from dlexp.imaging.inputs import LONG_SIDE, InputImage
from dlexp.index import Array

PASSED_TO_PILLOW = "passed_to_pillow"
_THINNEST = 64


class BadImage(Exception):
    """The bytes are no usable image. The message is the reason, and the caller adds the file."""


class UnsupportedImage(BadImage, Unsupported):
    """The picture may well be intact, but it is over a limit or in a form that is not read."""


class Decoder(ABC):
    """Turns image files into samples. Many threads use one decoder at once.

    Args:
        recipe: How a picture is resized, cropped and normalised.
        max_pixels: The most pixels that a file's header may claim.
        pixel_range: The values of black and white in pictures with more than 8 bits.

    Example:
        row = PillowDecoder(recipe, 10**8).sample(data, 0, scope)
    """

    gil_share = 0.25
    """The approximate share of a sample's decoding time in which the GIL is held."""

    def __init__(
        self, recipe: Recipe, max_pixels: int, pixel_range: PixelRange | None = None
    ) -> None:
        self.recipe = recipe
        self.max_pixels = max_pixels
        self.pixel_range = pixel_range

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, so that a spawned worker runs `__init__` itself."""
        return type(self), (self.recipe, self.max_pixels, self.pixel_range)

    @abstractmethod
    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        """Return the whole picture as RGB, for a user's transform."""

    def sources(self, files: Sequence[Bytes], scope: Scope) -> Iterator[InputImage]:
        """Yield each file in the form that a compiled transform takes."""
        return (InputImage.of_pixels(np.asarray(self.image(data, scope))) for data in files)

    @abstractmethod
    def sample(self, data: Bytes, sample: int, scope: Scope) -> Any:
        """Return the image resized and cropped by the recipe, as 1 x 3 x crop x crop."""

    def samples(self, files: Sequence[Bytes], ids: Array, scope: Scope) -> Any:
        """Return the rows of `sample` for several files, as one array or tensor."""
        rows = [self.sample(data, n, scope) for data, n in zip(files, ids.tolist(), strict=True)]
        if len(rows) == 1:
            return rows[0]
        out = scope.empty("image", tuple(rows[0].shape[1:]), rows[0].numpy().dtype)
        return np.concatenate([row.numpy() for row in rows], out=out)

    @abstractmethod
    def from_pixels(self, pixels: Array, sample: int, scope: Scope) -> Any:
        """Return what `sample` would, given the whole decoded picture as H x W x 3."""

    @abstractmethod
    def from_crop(self, crop: Array, scope: Scope) -> Any:
        """Return a copy of a row that `sample` gave as uint8, normalised if the recipe says so."""

    def from_all_pixels(self, pictures: Sequence[Array], ids: Array, scope: Scope) -> Array | None:
        """Run `from_pixels` on all pictures in one call, or return None if that is no faster."""
        return None

    def from_crops(self, crops: Sequence[Array], scope: Scope) -> Array | None:
        """Run `from_crop` on all crops in one call, or return None if that is no faster."""
        return None

    def header(self, data: Bytes) -> Image.Image:
        """Open the file with Pillow and check its size, without decoding the pixels."""
        try:
            with pillow_settings(self.max_pixels):
                image = Image.open(io.BytesIO(data))
        except UnidentifiedImageError:
            with pillow_settings(self.max_pixels):
                reason, is_intact = why_unidentified(data)
            raise (UnsupportedImage(reason) if is_intact else BadImage(reason)) from None
        except Image.DecompressionBombError:
            raise self._too_large("its header claims too many pixels") from None
        except Exception as error:  # Pillow's plugins raise errors of every type on damaged input
            raise BadImage(str(error)) from None
        self.check_size(*image.size)
        return image

    def check_size(self, width: int, height: int) -> None:
        """Refuse a picture that would take more memory than `max_pixels` allows."""
        if width * height > self.max_pixels:
            raise self._too_large(f"its header claims {width} x {height} pixels")
        # Decoding and resizing take memory for each row and column, however few pixels those have.
        if (side := max(width, height)) > LONG_SIDE and side * _THINNEST > self.max_pixels:
            claim = f"its {width} x {height} pixels take the memory of {side * _THINNEST}"
            raise self._too_large(claim)

    def _too_large(self, claim: str) -> UnsupportedImage:
        return UnsupportedImage(f"{claim}, over dataset.max_pixels={self.max_pixels}")

    def with_pillow(self, data: Bytes) -> Image.Image:
        """Decode the file to RGB with Pillow. Values of more than 8 bits are scaled."""
        image = self.header(data)
        try:
            with pillow_settings(self.max_pixels):
                return to_8_bits(image, data, self.pixel_range).convert("RGB")
        except Unsupported as reason:
            raise UnsupportedImage(str(reason)) from None
        except MemoryError:
            raise
        except Exception as error:
            raise BadImage(str(error)) from None

    def pass_to_pillow(self, data: Bytes, scope: Scope) -> Image.Image:
        """Use Pillow for a file that a faster decoder cannot handle, and count the fallback."""
        image = self.with_pillow(data)
        scope.tally.counts[PASSED_TO_PILLOW] += 1
        return image
