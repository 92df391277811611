"""Count the samples in a batch of any shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def count_rows(batch: Any) -> int | None:
    """Return the length of the batch's first array, or else of its first list of plain values."""
    return _first_array(batch) or _first_list(batch)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple)) else []


def _first_array(value: Any) -> int | None:
    if shape := getattr(value, "shape", None):
        return int(shape[0])
    return next(filter(None, map(_first_array, _parts(value))), None)


def _first_list(value: Any) -> int | None:
    parts = _parts(value)
    if isinstance(value, list) and parts and not _parts(parts[0]):
        return len(parts)
    return next(filter(None, map(_first_list, parts)), None)
