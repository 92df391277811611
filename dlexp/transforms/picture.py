"""`Picture`, the program that the steps of a transform are planned on, and its rendering."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from dlexp.imaging import backend
from dlexp.imaging.inputs import InputImage
from dlexp.imaging.ops import (
    BLACK,
    Affine,
    Arithmetic,
    Fill,
    Filter,
    Frame,
    Operation,
    Padding,
    Patch,
    Program,
    Resize,
)
from dlexp.imaging.pass_order import pass_order
from dlexp.runtime.memory import BufferPool, page_aligned

_POOLED_SIZES = range(64_000, 4_000_000)  # in bytes
_pool = BufferPool(page_aligned, spare=256)

# A picture's form is the kind of value that the original transform would hold at the same point.
IMAGE = 0  # a Pillow image in mode RGB or L
BYTES = 1  # a uint8 tensor
VALUES = 2  # a tensor whose values come from a lookup table of the levels
ERASED = 3  # either kind of tensor, with patches on it
WRAPPED = 4  # this is added to a tensor's form if the tensor is a `tv_tensors.Image`


class Unsupported(Exception):
    """A step cannot be planned on this picture, so it must run as it is.

    A plan must raise this before it draws a random number or changes the picture.
    """


class Picture(Program):
    """A program that is being planned, together with the size and form of its result so far.

    Consecutive crops and resizes are fused into one operation, from which the back end learns
    which window of the file it has to decode.

    Attributes:
        planes: The number of channels of the result, 1 or 3.
        form: The kind of value that the result is, such as `IMAGE`.
        origin: The Pillow image from which the input was copied, if there is one.
        table: The lookup table of planes x 1 x 256 that conversions and `Normalize` have built.
    """

    __slots__ = ("form", "height", "origin", "planes", "width")
    table: torch.Tensor | None

    def __init__(self, image: InputImage, planes: int = 3, form: int = IMAGE, origin: Any = None):
        self.input, self.operations, self.table, self.patches = image, [], None, ()
        self.planes, self.form, self.origin = planes, form, origin
        self.width, self.height = image.width, image.height

    @classmethod
    def of(cls, value: Any) -> "Picture | None":
        """Start from an RGB or grey Pillow image or uint8 tensor. Return None for other values."""
        if isinstance(value, Image.Image):
            if value.mode not in ("RGB", "L") or not value.width * value.height:
                return None
            return cls(InputImage.of_pixels(np.asarray(value)), len(value.mode), IMAGE, value)
        form = tensor_form(value)
        if form is None or form % WRAPPED != BYTES or value.ndim != 3 or not value.is_cpu:
            return None
        if len(value) not in (1, 3) or not value.numel():
            return None
        return cls(InputImage.of_planes(value.numpy()), len(value), form)

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.table is None else self.table.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.planes, self.height, self.width

    def add(self, operation: Operation) -> None:
        """Append an operation that keeps the picture's size."""
        self.operations.append(operation)

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        """Crop to a box, which must lie inside the picture."""
        if width == self.width and height == self.height:
            return
        self.width, self.height = width, height
        last = self.operations[-1] if self.operations else None
        if type(last) is Frame:
            left, top = last.left + left, last.top + top
            self.operations[-1] = Frame(width, height, left, top, last.padding, last.fill)
        elif type(last) is Resize:
            across = (*last.across[:3], last.across[3] + left)
            down = (*last.down[:3], last.down[3] + top)
            self.operations[-1] = Resize(width, height, across, down, last.filter, last.arithmetic)
        else:
            self.operations.append(Frame(width, height, left, top))

    def pad(self, sides: Sequence[int], padding: Padding, fill: Fill) -> None:
        """Add the numbers of pixels in `sides` on the left, top, right and bottom."""
        left, top, right, bottom = sides
        if left or top or right or bottom:
            self.width, self.height = self.width + left + right, self.height + top + bottom
            self.operations.append(Frame(self.width, self.height, -left, -top, padding, fill))

    def resize(self, width: int, height: int, kind: Filter) -> None:
        """Resize with the filter `kind`, as Pillow does for an image and torch for a tensor."""
        old_width, old_height = self.width, self.height
        if width == old_width and height == old_height:
            return
        self.width, self.height = width, height
        if kind == Filter.NEAREST:
            self.affine((old_width / width, 0, 0, 0, old_height / height, 0), kind, BLACK)
            return
        if self.form == IMAGE:
            arithmetic = pass_order(old_width, old_height, width, height)
        else:
            arithmetic = Arithmetic.AS_TORCH
        left, top = self._take_back_crop()
        across, down = (left, old_width, width, 0), (top, old_height, height, 0)
        self.operations.append(Resize(width, height, across, down, kind, arithmetic))

    def _take_back_crop(self) -> tuple[int, int]:
        """If the only operation is a crop inside the input, remove it and return its corner.

        Otherwise return (0, 0).
        """
        if len(self.operations) == 1 and type(crop := self.operations[0]) is Frame:
            width, height, left, top, _, _ = crop
            if 0 <= left <= self.input.width - width and 0 <= top <= self.input.height - height:
                self.operations.clear()
                return left, top
        return 0, 0

    def affine(self, matrix: tuple[float, ...], kind: Filter, fill: Fill) -> None:
        """Warp with a matrix that maps each point of the result to a point of the picture."""
        a, b, left, d, e, top = matrix
        if (a, b, d, e) == (1, 0, 0, 1) and left == int(left) and top == int(top):
            # No filter changes a level in a shift by whole pixels, so a crop gives the same result.
            self.operations.append(Frame(self.width, self.height, int(left), int(top), fill=fill))
        else:
            self.operations.append(Affine(self.width, self.height, matrix, kind, fill))

    def erase(self, patch: Patch) -> None:
        """Overwrite a box of the finished tensor. No operation can be planned after this."""
        self.patches += (patch,)
        self.form = self.form - self.form % WRAPPED + ERASED


def tensor_form(value: Any) -> int | None:
    """Return the form of a plain tensor or a `tv_tensors.Image`, and None for any other value."""
    if not isinstance(value, torch.Tensor):
        return None
    form, kind = BYTES if value.dtype == torch.uint8 else VALUES, type(value)
    if kind is torch.Tensor:
        return form
    return form + WRAPPED if kind.__module__ == "torchvision.tv_tensors._image" else None


def wrapped(tensor: torch.Tensor, form: int) -> torch.Tensor:
    """Return the tensor as a `tv_tensors.Image` if the form asks for one, and unchanged if not."""
    if form < WRAPPED:
        return tensor
    from torchvision import tv_tensors

    image: torch.Tensor = tensor.as_subclass(tv_tensors.Image)
    return image


def _empty(picture: Picture) -> torch.Tensor:
    """Allocate a picture's result, from a pool if it has the size of a typical sample.

    A DataLoader worker frees all samples of a batch at once. malloc would then return their pages
    to the system, and the next batch would have to fault them in again.
    """
    shape, dtype = picture.shape, picture.dtype
    size = math.prod(shape) * dtype.itemsize
    if size not in _POOLED_SIZES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_pool.take(size), dtype=dtype).view(shape)


def render(pictures: Sequence[Picture]) -> list[Any]:
    """Run the views of one sample, and return each as the original transform would hold it."""
    outputs = [_empty(picture) for picture in pictures]
    backend.current().run(pictures, outputs)
    return [_in_its_form(picture, out) for picture, out in zip(pictures, outputs, strict=True)]


def _in_its_form(picture: Picture, out: torch.Tensor) -> Any:
    if picture.form != IMAGE:
        return wrapped(out, picture.form)
    bands = [Image.fromarray(plane) for plane in out.numpy()]
    image = Image.merge("RGB", bands) if len(bands) == 3 else bands[0].copy()
    file = picture.input
    if picture.origin is not None:
        image.info = picture.origin.info.copy()
    elif file.opener and file.data is not None:  # a later step may read the Exif orientation
        image.info = file.opener.header(file.data).info
        image.info.pop("transparency", None)
    return image
