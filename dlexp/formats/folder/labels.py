"""Label a folder's pictures or clips by their folders, as Hugging Face's `imagefolder` does."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dlexp.contracts import Bytes, Read, Scope, Store, Task
from dlexp.errors import UsageError
from dlexp.fields import Field, Values
from dlexp.formats.base import Format, Singles
from dlexp.formats.classes import Classes, doubts, given_labels, unused_classes
from dlexp.index import HINTS, Array, Index, pack_classes

SOURCE = "label"
"""In `dataset.fields`, this source name means the name of the folder that holds a sample."""
_FOUND = f"{HINTS}classes"


def found_classes(names: Iterable[str]) -> list[str]:
    """Return the sorted names of the samples' parent folders, or [] if their depths differ."""
    folders = [folder.split("/") for folder in {name.rpartition("/")[0] for name in names}]
    if len(set(map(len, folders))) > 1 or [""] in folders:
        return []
    return sorted({parts[-1] for parts in folders})


def list_classes(
    store: Store, names: list[str], given: Classes, is_chosen: bool
) -> tuple[dict[str, Array], list[str]]:
    """Return the index's arrays for the class folders, and the notes on them.

    Args:
        store: The dataset's folder.
        names: The samples' names, with their folders.
        given: The value of `dataset.classes`.
        is_chosen: Whether `dataset.fields` names the label, which must then exist.
    """
    found = found_classes(names)
    if not found and (is_chosen or given is not None):
        raise UsageError(
            f"{store.where()} has no class folders at one depth. Leave dataset.classes out, and "
            f"the source {SOURCE} out of dataset.fields."
        )
    if given is not None:
        labels = given_labels(store, given, found)
        if unknown := [name for name in found if name not in labels]:
            raise UsageError(f"dataset.classes lacks the folder {unknown[0]}. Add it.")
        return pack_classes(labels), unused_classes(labels, found)
    arrays = {_FOUND: np.frombuffer(json.dumps(found).encode(), np.uint8)}
    if len(found) > 1 and names[0].count("/") == 1:
        return arrays, doubts(store, found, set(found), [])
    return arrays, []


def classes_of(index: Index, count: int) -> list[str]:
    """Return an index's class names. They are derived from the keys if no array holds them."""
    if _FOUND in index.arrays:
        return list(json.loads(index.arrays[_FOUND].tobytes()))
    return index.classes or found_classes(map(index.key, range(count)))


class Labelled(Singles):
    """Wraps the format that reads the files, and adds fields for each sample's class folder.

    Such a field holds the folder's position in `facts["classes"]`, or the folder's name if the
    field's kind is `text`.
    """

    def __init__(self, files: Format, facts: dict[str, Any]) -> None:
        super().__init__(files.index, facts)
        self._files = files
        self._labels = {name: label for label, name in enumerate(facts["classes"])}
        self._added = [field for field in self.fields if field not in files.fields]
        self._reads_files = len(self._added) < len(self.fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Labelled, (self._files, self.facts)

    def narrowed(self, field: Field) -> Format:
        if field in self._added:
            return Labelled(self._files, self.facts | {"fields": [field]})
        return self._files.narrowed(field)

    def _class_of(self, sample: int) -> str:
        return self.index.key(sample).rsplit("/", 2)[-2]

    def labels(self) -> Array:
        return np.array([self._labels[self._class_of(n)] for n in range(self.count)], np.int64)

    def reads(self, task: Task) -> Sequence[Read]:
        return self._files.reads(task) if self._reads_files else ()

    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        values = self._files.values(task, data, scope) if self._reads_files else {}
        name = self._class_of(task.start)
        for field in self._added:
            values[field.name] = [name if field.kind == "text" else self._labels[name]]
        return values

    def place(self, sample: int) -> str:
        return self._files.place(sample)
