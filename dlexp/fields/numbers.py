"""The kinds `number` and `array`."""

import math
from typing import Any

import numpy as np
import torch

from dlexp.contracts import Batch
from dlexp.errors import Unsupported
from dlexp.fields.base import Kind
from dlexp.fields.npy import BadArray, view
from dlexp.fields.plain import as_text
from dlexp.index import Array
from dlexp.tally import Tally


class Number(Kind):
    """Gives one tensor of numbers.

    A table's numbers keep their type. Others are int64, or float64 if any has a fraction.
    """

    def decode(self, value: Any) -> Any:
        if not isinstance(value, int | float | np.generic):
            text = as_text(value).strip() if value is not None else "null"
            try:
                value = int(text) if text.lstrip("+-").isdigit() else float(text)
            except ValueError:
                reason = f"it is {text[:40]!r}, and no number"
                if not text:
                    raise ValueError(reason) from None
                key = f"dataset.fields.{self.name}={self.sources[0]}"
                kind = "json" if value is None else "text"
                raise Unsupported(f"{reason}. To get it as it is, set {key}:{kind}") from None
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise Unsupported("it is too large for int64. Use the kind json")
        return float(value) if self.name in self.setting.facts.get("floats", ()) else value

    def collate(self, batch: Batch, tally: Tally) -> None:
        batch[self.name] = torch.from_numpy(np.array(batch[self.name]))


def as_array(value: Any, max_file_mb: float | None) -> Array:
    """Return a copy of a NumPy file's array, or of nested lists, in the machine's byte order."""
    if isinstance(value, bytes | memoryview):
        try:
            value = view(value, None, (max_file_mb or math.inf) * 1e6)
        except BadArray as reason:
            raise (reason if isinstance(reason, Unsupported) else ValueError(reason)) from None
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise Unsupported("it is no array of numbers. Use the kind json")
    return array.astype(array.dtype.newbyteorder("="), "C")


class Arrays(Kind):
    """Stacks .npy files or lists of numbers. If their shapes differ, it gives a list of tensors.

    A Hugging Face array feature whose first dimension is variable always gives a list. In any such
    feature, a null row becomes None.
    """

    def decode(self, value: Any) -> Array | None:
        if value is None and "shape" in self.declared:
            return None
        return as_array(value, self.setting.options.max_file_mb)

    def collate(self, batch: Batch, tally: Tally) -> None:
        arrays = batch[self.name]
        shapes = {None if array is None else array.shape for array in arrays}
        if len(shapes) == 1 and None not in shapes and None not in self.declared.get("shape", ()):
            batch[self.name] = torch.from_numpy(np.stack(arrays))
        else:
            batch[self.name] = [None if one is None else torch.from_numpy(one) for one in arrays]
