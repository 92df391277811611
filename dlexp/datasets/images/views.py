"""Several views of each image: a column for each, and in a batch a list or dict under `image`."""

from typing import Any

from dlexp.batching import StackedRows
from dlexp.contracts import Batch
from dlexp.errors import UsageError

_LISTED, _NAMED = "image[]", "image{}"


def columns_of(value: Any) -> dict[str, Any]:
    """Return a transform's one result, or each of its views, by the name of its column."""
    if isinstance(value, list | tuple) and value:
        return {f"{_LISTED}{n}": view for n, view in enumerate(value)}
    if isinstance(value, dict) and value:
        if not all(isinstance(name, str) for name in value):
            raise UsageError("The dict that dataset.transform returns needs strings as its keys.")
        return {f"{_NAMED}{name}": view for name, view in value.items()}
    return {"image": value}


class GatherViews(StackedRows):
    def collate(self, batch: Batch) -> Batch:
        if "image" in batch:
            return batch
        views = {name: view for name, view in batch.items() if name.startswith((_LISTED, _NAMED))}
        image: Any = list(views.values())
        if next(iter(views)).startswith(_NAMED):
            image = {name.removeprefix(_NAMED): view for name, view in views.items()}
        return {"id": batch["id"], "image": image, "label": batch["label"]}
