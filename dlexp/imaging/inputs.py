"""The pictures that programs start from: files that are still encoded, or pixels in memory."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dlexp.imaging import libraries
from dlexp.imaging.libraries import Encoded
from dlexp.index import Array

LONG_SIDE = 65_535
"""A picture with a longer side needs more memory than its pixel count suggests, because decoding
and resizing allocate for each row and column."""


class Opener:
    """Opens the files that a back end cannot take by itself, with Pillow's limits and errors.

    A subclass may apply other limits and raise other errors. Each method raises for a bad file.
    """

    @property
    def max_pixels(self) -> float:
        """A back end calls `header` before it decodes a picture with more pixels than this."""
        return Image.MAX_IMAGE_PIXELS or math.inf

    def header(self, data: Encoded) -> Image.Image:
        """Open a file with Pillow, without decoding it."""
        return Image.open(io.BytesIO(data))

    def pixels(self, data: Encoded) -> Array:
        """Decode a whole file to H x W x 3, with the fastest library that gives Pillow's pixels."""
        header = self.header(data)
        pixels = libraries.decode(data, header)
        return np.asarray(header.convert("RGB")) if pixels is None else pixels

    def image(self, data: Encoded) -> Image.Image:
        """Decode a whole file to an RGB image, as torchvision's `pil_loader` does."""
        return self.header(data).convert("RGB")


@dataclass(slots=True, eq=False)
class InputImage:
    """A picture of known size that a program can start from. Only one thread may use it.

    Attributes:
        pixels: The contiguous uint8 pixels, or None while the file is still encoded.
        data: The bytes of the file, if the picture came from one.
        opener: The opener of that file, which decodes it if the back end declines it.
        planar: Whether `pixels` is 3 x H x W. Otherwise it is H x W x 3, or H x W of grey.
    """

    width: int
    height: int
    pixels: Array | None
    data: Encoded | None = None
    opener: Opener | None = None
    planar: bool = False

    @classmethod
    def of_planes(cls, planes: Array) -> "InputImage":
        """Wrap a uint8 array of 3 x H x W, or of 1 x H x W for a grey picture."""
        if len(planes) == 1:
            return cls.of_pixels(planes[0])
        return cls(planes.shape[2], planes.shape[1], np.ascontiguousarray(planes), planar=True)

    @classmethod
    def of_pixels(
        cls, pixels: Array, data: Encoded | None = None, opener: Opener | None = None
    ) -> "InputImage":
        """Wrap a uint8 array of H x W x 3, or of H x W for a grey picture."""
        shape = pixels.shape
        return cls(shape[1], shape[0], np.ascontiguousarray(pixels), data, opener)


def in_groups(images: Iterable[InputImage]) -> Iterator[list[InputImage]]:
    """Split inputs into groups to run together, with at most one fully decoded file in each.

    `Backend.open` decodes a file that it cannot take when its iterator reaches that file. Running
    each group before taking the next keeps such files from piling up in memory.
    """
    group = []
    for image in images:
        group.append(image)
        if image.pixels is not None and image.data is not None:
            yield group
            group = []
    if group:
        yield group
