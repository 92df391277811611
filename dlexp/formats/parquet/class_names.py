"""Check that all files of a table give the same class the same number."""

from collections.abc import Collection, Iterator
from typing import Any

from dlexp.doubts import doubt
from dlexp.formats.parquet.features import features_of


def _declared_names(feature: Any, path: str) -> Iterator[tuple[str, list[Any]]]:
    """Yield the path and the names of each ClassLabel in a feature, also inside lists and dicts."""
    if isinstance(feature, list):
        for element in feature:
            yield from _declared_names(element, path)
    elif isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        if isinstance(names := feature.get("names"), list):
            yield path, names
    elif isinstance(feature, dict):
        for name, inner in feature.items():
            yield from _declared_names(inner, path if name == "feature" else f"{path}.{name}")


class ClassNames:
    """Compares the ClassLabel names that each file declares with those of the files before it."""

    def __init__(self) -> None:
        self._longest: dict[str, tuple[str, list[Any]]] = {}
        self.doubts: list[str] = []
        """A doubt about the first number that two files give to different classes, if any."""

    def add(self, where: str, schema: Any, columns: Collection[str]) -> None:
        """Take in the declarations of one file's chosen columns. A file may add classes."""
        for column, feature in features_of(schema).items():
            if column in columns:
                for path, names in _declared_names(feature, column):
                    self._compare(where, path, names)

    def _compare(self, where: str, path: str, names: list[Any]) -> None:
        other, known = self._longest.setdefault(path, (where, names))
        for number, (theirs, ours) in enumerate(zip(known, names, strict=False)):
            if theirs != ours and not self.doubts:
                text = (
                    f"In the column {path}, {number} means {theirs} in {other}, and {ours} in "
                    f"{where}. Save the files again with one list of class names, or choose files "
                    "that agree with a pattern in dataset.path."
                )
                self.doubts.append(doubt("labels", text))
        if len(names) > len(known):
            self._longest[path] = where, names
