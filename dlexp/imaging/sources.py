"""Where a program's pictures come from: files that its kernels decode, or pixels in memory."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from dlexp.imaging import codes, libraries
from dlexp.imaging.libraries import Encoded
from dlexp.index import Array

LONG_SIDE = 65_535
"""Pictures with a longer side take more memory than their pixels tell."""


class Opener(Protocol):
    """Decides on the files that the kernels are unsure of. Its methods raise for a bad one."""

    @property
    def max_pixels(self) -> float:
        """A picture with more is shown to `header` first."""

    def header(self, data: Encoded) -> Image.Image:
        """Open the file with Pillow, without decoding it."""

    def pixels(self, data: Encoded) -> Array:
        """Decode it whole, to H x W x 3."""

    def image(self, data: Encoded) -> Image.Image:
        """Decode it whole, as torchvision's `pil_loader` does."""


class LikePillow:
    """The `Opener` with Pillow's own limits and errors."""

    @property
    def max_pixels(self) -> float:
        return Image.MAX_IMAGE_PIXELS or math.inf

    def header(self, data: Encoded) -> Image.Image:
        return Image.open(io.BytesIO(data))

    def pixels(self, data: Encoded) -> Array:
        header = self.header(data)
        pixels = libraries.decode(data, header)
        return np.asarray(header.convert("RGB")) if pixels is None else pixels

    def image(self, data: Encoded) -> Image.Image:
        return self.header(data).convert("RGB")


def address_of(array: Array) -> int:
    return array.ctypes.data


class Source:
    """A source's instruction, and the memory that it points into. For one thread."""

    __slots__ = ("data", "height", "instruction", "memory", "opener", "width")

    def __init__(self, code: int, width: int, height: int, memory: Any, address: int, extra: int):
        self.width, self.height, self.memory = width, height, memory
        self.instruction = (codes.HEAD + 2, code, width, height, address, extra)
        self.data: Encoded | None = None
        """The file, if it came from one."""
        self.opener: Opener | None = None

    @property
    def is_encoded(self) -> bool:
        return self.instruction[1] == codes.ENCODED

    @classmethod
    def of_planes(cls, planes: Array) -> "Source":
        """From 3 x H x W, or 1 x H x W of grey."""
        if len(planes) == 1:
            return cls.of_pixels(planes[0])
        planes = np.ascontiguousarray(planes)
        return cls(codes.PLANES, planes.shape[2], planes.shape[1], planes, address_of(planes), 0)

    @classmethod
    def of_pixels(cls, pixels: Array) -> "Source":
        """From H x W x 3, or H x W of grey."""
        pixels = np.ascontiguousarray(pixels)
        (height, width), channels = pixels.shape[:2], 3 if pixels.ndim == 3 else 1
        return cls(codes.INTERLEAVED, width, height, pixels, address_of(pixels), channels)


def open_all(files: Sequence[Encoded], opener: Opener) -> Iterator[Source]:
    """Yield a source for each file. One that the kernels do not take is decoded at its turn."""
    from dlexp.imaging import png, program

    places = [(address_of(np.frombuffer(data, np.uint8)), len(data)) for data in files]
    found = program.measure(np.array(places), png.libdeflate()).tolist()
    limit = opener.max_pixels
    for data, place, (verdict, width, height) in zip(files, places, found, strict=True):
        if verdict == png.DECLINED:
            source = Source.of_pixels(opener.pixels(data))
        else:
            if verdict != png.PLAIN or width * height > limit or max(width, height) > LONG_SIDE:
                opener.header(data)
            source = Source(codes.ENCODED, width, height, data, *place)
        source.data, source.opener = data, opener
        yield source
