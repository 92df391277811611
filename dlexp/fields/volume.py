"""The kind `volume`: arrays that are cropped together, such as a scan and its segmentation."""

import math
import random
from typing import Any

import numpy as np

from dlexp.columns import join
from dlexp.contracts import PlainScope, Rows, Scope
from dlexp.errors import SampleError, Unsupported
from dlexp.fields.base import Kind, Setting, Values
from dlexp.fields.npy import BadArray, view
from dlexp.index import Array


class Volume(Kind):
    """Decodes all the fields of its kind, and cuts the same window out of each."""

    followers = ("volume",)
    task_rows = 1
    sample_bytes = None

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._options = setting.options.volume_options()

    def rows(self, values: Values, ids: Array, scope: Scope) -> Rows:
        if len(ids) == 1:
            return self._sample(values, 0, ids.item(), scope)
        apart = PlainScope(scope.epoch, scope.tally)
        return join(
            [
                {"id": ids[at : at + 1], **self._sample(values, at, sample, apart)}
                for at, sample in enumerate(ids.tolist())
            ]
        )

    def _sample(self, values: Values, at: int, sample: int, scope: Scope) -> Rows:
        names = [field.name for field in self.setting.fields]
        arrays = {name: self._array(values[name][at], name, sample) for name in names}
        if self._options.crop:
            return self._cropped(arrays, self._options.crop, sample, scope)
        return {name: _as_row(array, name, scope) for name, array in arrays.items()}

    def _array(self, value: Any, name: str, sample: int) -> Array:
        try:
            if isinstance(value, bytes | memoryview):
                return view(value, self._options.members.get(name), self._options.max_bytes)
            if (array := np.asarray(value)).dtype.kind not in "biufc":
                raise BadArray("it is no array of numbers")
        except (BadArray, ValueError) as reason:
            raise self.bad(sample, reason, name) from None
        # The format may hand the same memory to a later epoch, so the batch must get a copy.
        array = array.view()
        array.flags.writeable = False
        return array

    def _cropped(
        self, arrays: dict[str, Array], crop: list[int], sample: int, scope: Scope
    ) -> dict[str, Array]:
        """Cut one window out of all the arrays. A side that is too short is centred in zeros."""
        options, first = self._options, self.name
        # A label that is one class number has nothing to crop.
        volumes = {n: a for n, a in arrays.items() if n == first or a.size > 1 or a.ndim > 1}
        axes = {name: self._cropped_axes(array, len(crop)) for name, array in volumes.items()}
        sides = arrays[first].shape[axes[first]]
        if len(sides) < len(crop) or any(a.shape[axes[n]] != sides for n, a in volumes.items()):
            shapes = " and ".join(str(list(array.shape)) for array in arrays.values())
            raise SampleError(
                f"Cannot crop {self.setting.place(sample)}: {shapes} must share the {len(crop)} "
                f"sides of {options.crop_key}. Those are the last, or with "
                "dataset.channels_last=true the first."
            )
        rng = random.Random(f"{self.setting.context.seed}/{scope.epoch}/{sample}")
        source: list[Any] = []
        target: list[Any] = []
        for side, size in zip(sides, crop, strict=True):
            spare, kept = max(side - size, 0), min(side, size)
            start = rng.randint(0, spare) if options.random_crop else spare // 2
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
            if (size := math.prod(shape) * array.itemsize) > options.max_bytes:
                raise Unsupported(
                    f"The crop of {self.setting.place_of(first, sample)} would take "
                    f"{size / 1e6:,.0f} MB, over {options.limit_key}."
                )
            row = rows[name] = scope.empty(name, tuple(shape), array.dtype.newbyteorder("="))
            if filled < 1:
                row.fill(0)
            before = [slice(None)] * axes[name].start
            row[0][(*before, *target)] = array[(*before, *source)]
        if filled < 0.5:
            scope.tally.notice(
                f"crop(s) are mostly padding. Lower {options.crop_key}, or if the last axis holds "
                "channels, set dataset.channels_last=true.",
                sample,
                f"{self.setting.place_of(first, sample)}, of {list(arrays[first].shape)}",
            )
        return rows

    def _cropped_axes(self, array: Array, count: int) -> slice:
        first = 0 if self._options.channels_last else max(array.ndim - count, 0)
        return slice(first, first + count)


def _as_row(array: Array, name: str, scope: Scope) -> Array:
    """Return the array as one row. It is copied only if torch cannot use its memory as it is."""
    if array.flags.carray and array.dtype.isnative:
        return array[None]
    row = scope.empty(name, array.shape, array.dtype.newbyteorder("="))
    row[0] = array
    return row
