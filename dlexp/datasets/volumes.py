"""NumPy volumes, each with an optional label volume."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, field_validator

from dlexp.contracts import (
    Bytes,
    Context,
    Dataset,
    Ranges,
    Read,
    Rows,
    Scope,
    Source,
    Store,
    Task,
    WholeFile,
)
from dlexp.contracts.text import TEXT
from dlexp.errors import SampleError, UsageError
from dlexp.fields.npy import BadArray, view
from dlexp.formats.folder.pairs import index_pairs
from dlexp.index import Array, Index

Side = Annotated[int, Field(ge=1, le=4096)]
_MOSTLY_PADDING = (
    "crop(s) are mostly padding. Lower dataset.crop, or if the last axis holds channels, set "
    "dataset.channels_last=true."
)
Pattern = Annotated[str, Field(pattern=r"^[^*]*\*[^*]*$"), TEXT]


class Volumes(Dataset):
    batch_size: ClassVar[int] = 1

    image_pattern: Pattern = "*_x.npy"
    label_pattern: Pattern | None = "*_y.npy"
    image_key: Annotated[str, TEXT] | None = None
    label_key: Annotated[str, TEXT] | None = None
    crop: Annotated[list[Side], Field(min_length=1)] | None = None
    random_crop: bool = False
    channels_last: bool = False
    max_array_mb: Annotated[float, Field(gt=0)] = 8000

    @field_validator("crop", mode="before")
    @classmethod
    def _cube(cls, value: Any) -> Any:
        return [value] * 3 if type(value) is int else value

    def check(self) -> None:
        if self.random_crop and not self.crop:
            raise UsageError("dataset.random_crop needs a size, such as dataset.crop=128.")
        if self.channels_last and not self.crop:
            raise UsageError("dataset.channels_last only says which axes dataset.crop is for.")
        if self.image_pattern == self.label_pattern and self.image_key == self.label_key:
            raise UsageError("For both arrays in one .npz, set dataset.image_key and label_key.")

    def index_options(self) -> str:
        return f"{self.image_pattern} {self.label_pattern}"

    def index(self, store: Store) -> Index:
        return index_pairs(store, self.image_pattern, self.label_pattern)

    def open(self, index: Index, context: Context) -> "VolumeSource":
        return VolumeSource(index, self, context.seed)


@dataclass(frozen=True)
class VolumeSource(Source):
    index: Index
    options: Volumes
    seed: int
    sample_bytes: int | None = None

    @property
    def details(self) -> dict[str, str]:  # type: ignore[override]
        return {}

    def blocks(self) -> Ranges:
        ids = np.arange(len(self.index.arrays["sizes"]), dtype=np.int64)
        return Ranges(ids, ids + 1)

    def split(self, start: int, stop: int) -> Sequence[Task]:
        return (Task(start, stop),)

    def reads(self, task: Task) -> Sequence[Read]:
        sizes = self.index.arrays["sizes"][task.start].tolist()
        first = task.start * len(sizes)
        return [WholeFile(self.index.key(first + n), 0, size) for n, size in enumerate(sizes)]

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        options, keys = self.options, [read.key for read in self.reads(task)]
        parts = {"image": (0, options.image_key)}
        if len(data) > 1 or options.image_pattern == options.label_pattern:
            parts["label"] = (-1, options.label_key)
        arrays = {}
        for name, (file, member) in parts.items():
            try:
                arrays[name] = view(data[file], member, options.max_array_mb * 1e6)
            except BadArray as reason:
                raise SampleError(f"Cannot decode {keys[file]}: {reason}.") from None
        if options.crop:
            arrays = self._cropped(arrays, options.crop, task.start, scope, keys)
        else:
            arrays = {name: _as_row(array, name, scope) for name, array in arrays.items()}
        return {"id": np.array([task.start], np.int64), **arrays}

    def _cropped(
        self, arrays: dict[str, Array], crop: list[int], sample: int, scope: Scope, keys: list[str]
    ) -> dict[str, Array]:
        """One window for image and label. A shorter side lies in the middle of zeros."""
        # A label that is one class number has nothing to crop.
        volumes = {n: a for n, a in arrays.items() if n == "image" or a.size > 1 or a.ndim > 1}
        axes = {name: self._cropped_axes(array, len(crop)) for name, array in volumes.items()}
        sides = arrays["image"].shape[axes["image"]]
        if len(sides) < len(crop) or any(a.shape[axes[n]] != sides for n, a in volumes.items()):
            shapes = " and ".join(str(list(array.shape)) for array in arrays.values())
            raise SampleError(
                f"Cannot crop {' and '.join(keys)}: {shapes} must share the {len(crop)} sides of "
                "dataset.crop. Those are the last, or with dataset.channels_last=true the first."
            )
        rng = random.Random(f"{self.seed}/{scope.epoch}/{sample}")
        source: list[Any] = []
        target: list[Any] = []
        for side, size in zip(sides, crop, strict=True):
            spare, kept = max(side - size, 0), min(side, size)
            start = rng.randint(0, spare) if self.options.random_crop else spare // 2
            source.append(slice(start, start + kept))
            target.append(slice((size - kept) // 2, (size - kept) // 2 + kept))
        filled = math.prod(map(min, sides, crop)) / math.prod(crop)
        rows = {}
        for name, array in arrays.items():
            if name not in volumes:
                rows[name] = _as_row(array, name, scope)
                continue
            shape = list(array.shape)
            shape[axes[name]] = crop
            if (size := math.prod(shape) * array.itemsize) > self.options.max_array_mb * 1e6:
                raise SampleError(
                    f"The crop of {keys[0]} would take {size / 1e6:,.0f} MB, over "
                    "dataset.max_array_mb."
                )
            row = rows[name] = scope.empty(name, tuple(shape), array.dtype.newbyteorder("="))
            if filled < 1:
                row.fill(0)
            before = [slice(None)] * axes[name].start
            row[0][(*before, *target)] = array[(*before, *source)]
        if filled < 0.5:
            scope.tally.notice(
                _MOSTLY_PADDING, sample, f"{keys[0]}, of {list(arrays['image'].shape)}"
            )
        return rows

    def _cropped_axes(self, array: Array, count: int) -> slice:
        first = 0 if self.options.channels_last else max(array.ndim - count, 0)
        return slice(first, first + count)


def _as_row(array: Array, name: str, scope: Scope) -> Array:
    """The very bytes that were read, unless torch cannot use them as they lie."""
    if array.flags.carray and array.dtype.isnative:
        return array[None]
    row = scope.empty(name, array.shape, array.dtype.newbyteorder("="))
    row[0] = array
    return row
