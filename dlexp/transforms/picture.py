"""A picture that is yet to be made: a source, and the operations that are planned on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dlexp.imaging import codes
from dlexp.imaging.codes import HEAD
from dlexp.imaging.pass_order import pass_order, pillows_rule
from dlexp.imaging.sources import Source
from dlexp.runtime.memory import BufferPool, page_aligned

Fill = tuple[int, int, int]
BLACK = (0, 0, 0)
_POOLED_SIZES = range(64_000, 4_000_000)
_pool = BufferPool(page_aligned, spare=256)

# A form is what the original would hold at that point. Add `WRAPPED` for a tv_tensors.Image.
IMAGE = 0  # a Pillow image, RGB or L
BYTES = 1  # a uint8 tensor
VALUES = 2  # a tensor whose values are a `Table` of the grey levels
ERASED = 3  # either tensor, with patches on it
WRAPPED = 4


class Unsupported(Exception):
    """A step cannot be planned on this picture. It is raised before anything is drawn or added."""


@dataclass(frozen=True, eq=False)
class Table:
    """The output for each grey level of each plane. Conversions and `Normalize` change this."""

    values: torch.Tensor
    """Planes x 1 x 256, contiguous."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave `arguments` behind, since an address holds in one process only."""
        return Table, (self.values,)

    @cached_property
    def arguments(self) -> tuple[int, int]:
        return self.values.data_ptr(), self.values.element_size()


class Patch(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    values: torch.Tensor


class Picture:
    """Crops and resizes that follow each other become one, so the decoder learns its window."""

    __slots__ = (
        "form",
        "height",
        "origin",
        "patches",
        "planes",
        "source",
        "steps",
        "table",
        "width",
    )

    def __init__(self, source: Source, planes: int = 3, form: int = IMAGE, origin: Any = None):
        self.source, self.planes, self.form = source, planes, form
        self.origin = origin
        """The Pillow image that the source was copied from, if any."""
        self.width, self.height = source.width, source.height
        self.steps: list[list[float]] = []
        self.table: Table | None = None
        self.patches: tuple[Patch, ...] = ()

    @classmethod
    def of(cls, value: Any) -> "Picture | None":
        """Return a picture of an RGB or grey image or uint8 tensor, and None of anything else."""
        if isinstance(value, Image.Image):
            if value.mode not in ("RGB", "L") or not value.width * value.height:
                return None
            return cls(Source.of_pixels(np.asarray(value)), len(value.mode), IMAGE, value)
        form = tensor_form(value)
        if form is None or form % WRAPPED != BYTES or value.ndim != 3 or not value.is_cpu:
            return None
        if len(value) not in (1, 3) or not value.numel():
            return None
        return cls(Source.of_planes(value.numpy()), len(value), form)

    @property
    def dtype(self) -> torch.dtype:
        return self.table.values.dtype if self.table else torch.uint8

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.planes, self.height, self.width

    def add(self, code: int, *arguments: float) -> None:
        """Plan a kernel that gives a picture of the present size."""
        self.steps.append([HEAD + len(arguments), code, self.width, self.height, *arguments])

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        """The box lies inside the picture."""
        if width == self.width and height == self.height:
            return
        self.width, self.height = width, height
        last = self.steps[-1] if self.steps else None
        if last and last[1] in (codes.FRAME, codes.RESIZE):
            across, down = (HEAD, HEAD + 1) if last[1] == codes.FRAME else (HEAD + 3, HEAD + 7)
            last[2:4] = width, height
            last[across] += left
            last[down] += top
        else:
            self.add(codes.FRAME, left, top, codes.CONSTANT, *BLACK)

    def pad(self, sides: Sequence[int], padding: int, fill: Fill) -> None:
        """`sides` are left, top, right and bottom."""
        left, top, right, bottom = sides
        if left or top or right or bottom:
            self.width, self.height = self.width + left + right, self.height + top + bottom
            self.add(codes.FRAME, -left, -top, padding, *fill)

    def resize(self, width: int, height: int, kind: int) -> None:
        """As Pillow does, or for a tensor as torch does."""
        old_width, old_height = self.width, self.height
        if width == old_width and height == old_height:
            return
        self.width, self.height = width, height
        if kind == codes.NEAREST:
            self.affine((old_width / width, 0, 0, 0, old_height / height, 0), kind, BLACK)
            return
        arithmetic = codes.AS_TORCH
        if self.form == IMAGE:
            arithmetic = pass_order(pillows_rule(), old_width, old_height, width, height)
        left, top = self._take_back_crop()
        across, down = (left, old_width, width, 0), (top, old_height, height, 0)
        self.add(codes.RESIZE, *across, *down, kind, arithmetic)

    def _take_back_crop(self) -> tuple[float, float]:
        """If all so far is a crop within the source, remove it. Return its corner, or 0, 0."""
        if len(self.steps) == 1 and self.steps[0][1] == codes.FRAME:
            _, _, width, height, left, top, *_ = self.steps[0]
            if 0 <= left <= self.source.width - width and 0 <= top <= self.source.height - height:
                self.steps.clear()
                return left, top
        return 0, 0

    def affine(self, matrix: Sequence[float], kind: int, fill: Fill) -> None:
        """The matrix maps a point of the result to one of the picture."""
        a, b, left, d, e, top = matrix
        if (a, b, d, e) == (1, 0, 0, 1) and left == int(left) and top == int(top):
            self.add(codes.FRAME, left, top, codes.CONSTANT, *fill)  # no filter changes a pixel
        else:
            self.add(codes.AFFINE, *matrix, kind, *fill)

    def erase(self, patch: Patch) -> None:
        self.patches += (patch,)
        self.form = self.form - self.form % WRAPPED + ERASED

    def instructions(self, address: int, streaming: bool) -> list[float]:
        """Return those that write it to an address. `patch` must follow."""
        numbers: list[float] = []
        for step in self.steps:
            numbers += step
        table = self.table.arguments if self.table else (0, 1)
        numbers += (HEAD + 5, codes.STORE, 0, 0, address, self.planes, *table, streaming)
        return numbers

    def patch(self, out: torch.Tensor) -> None:
        for top, left, height, width, values in self.patches:
            out[:, top : top + height, left : left + width] = values


def tensor_form(value: Any) -> int | None:
    """Return the form of a plain tensor or a tv_tensors.Image, and None of anything else."""
    if not isinstance(value, torch.Tensor):
        return None
    form, kind = BYTES if value.dtype == torch.uint8 else VALUES, type(value)
    if kind is torch.Tensor:
        return form
    return form + WRAPPED if kind.__module__ == "torchvision.tv_tensors._image" else None


def wrapped(tensor: torch.Tensor, form: int) -> torch.Tensor:
    if form < WRAPPED:
        return tensor
    from torchvision import tv_tensors

    image: torch.Tensor = tensor.as_subclass(tv_tensors.Image)
    return image


def _empty(picture: Picture) -> torch.Tensor:
    """A DataLoader's worker frees a batch's samples at once, and malloc then drops their pages."""
    size = math.prod(picture.shape) * picture.dtype.itemsize
    if size not in _POOLED_SIZES:
        return torch.empty(picture.shape, dtype=picture.dtype, device="cpu")
    return torch.frombuffer(_pool.take(size), dtype=picture.dtype).view(picture.shape)


def render(pictures: Sequence[Picture]) -> list[Any]:
    """Return what the original would hold, for pictures of one source. It is decoded once."""
    from dlexp.imaging.running import run

    source = pictures[0].source
    numbers: list[float] = list(source.instruction)
    outs = [_empty(picture) for picture in pictures]
    for picture, out in zip(pictures, outs, strict=True):
        numbers += picture.instructions(out.data_ptr(), streaming=picture.table is not None)
    run(numbers, [source])
    return [_finished(picture, out) for picture, out in zip(pictures, outs, strict=True)]


def _finished(picture: Picture, out: torch.Tensor) -> Any:
    if picture.form != IMAGE:
        picture.patch(out)
        return wrapped(out, picture.form)
    bands = [Image.fromarray(plane) for plane in out.numpy()]
    image = Image.merge("RGB", bands) if len(bands) == 3 else bands[0].copy()
    source = picture.source
    if picture.origin is not None:
        image.info = picture.origin.info.copy()
    elif source.opener and source.data is not None:  # a step may ask for the Exif orientation
        image.info = source.opener.header(source.data).info
        image.info.pop("transparency", None)
    return image
