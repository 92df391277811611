"""Carry several views of each image as separate columns, and gather them again in the batch.

A list of views becomes the columns `image[]0`, `image[]1` and so on. A dict becomes `image{}name`.
"""

from typing import Any

from dlexp.contracts import Batch
from dlexp.errors import UsageError

_LISTED, _NAMED = "image[]", "image{}"


def columns_of(value: Any) -> dict[str, Any]:
    """Map column names to the result of a transform, or to each view if it has several."""
    if isinstance(value, list | tuple) and value:
        return {f"{_LISTED}{n}": view for n, view in enumerate(value)}
    if isinstance(value, dict) and value:
        if not all(isinstance(name, str) for name in value):
            raise UsageError("The dict that dataset.transform returns needs strings as its keys.")
        return {f"{_NAMED}{name}": view for name, view in value.items()}
    return {"image": value}


def gather_views(batch: Batch, field: str) -> None:
    """Replace the columns of a field's views, if it has several, with one list or dict of them."""
    listed, named = (field + prefix.removeprefix("image") for prefix in (_LISTED, _NAMED))
    views = {name: batch.pop(name) for name in list(batch) if name.startswith((listed, named))}
    if any(name.startswith(named) for name in views):
        batch[field] = {name.removeprefix(named): view for name, view in views.items()}
    elif views:
        batch[field] = list(views.values())
