"""Compare rows of any kind, and report a broken promise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def expect(holds: object, promise: str) -> None:
    """Raise `AssertionError(promise)` unless `holds`. Unlike `assert`, this works under `-O`."""
    if not holds:
        raise AssertionError(promise)


def same(a: Any, b: Any) -> bool:
    """Return whether two nests of arrays, tensors and plain values are equal. NaN equals NaN."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray | torch.Tensor) and isinstance(b, np.ndarray | torch.Tensor):
        first, second = (torch.tensor(x) if isinstance(x, np.ndarray) else x for x in (a, b))
        if first.shape != second.shape or first.dtype != second.dtype:
            return False
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    return bool(a == b)
