"""Count the files that a dataset leaves out, for a note."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable

_NO_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|rst|txt))?|thumbs\.db|desktop\.ini", re.IGNORECASE
)


def is_no_data(key: str) -> bool:
    """Return whether a file is a README or the like, which is left out without a note."""
    return _NO_DATA.fullmatch(posixpath.basename(key)) is not None


class LeftOut:
    """Counts files by their extension."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self.kinds: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        for key in keys:
            self.add(key)

    def add(self, key: str) -> None:
        name = posixpath.basename(key)
        if not is_no_data(name):
            kind = posixpath.splitext(name)[1].lower() or "no extension"
            self.kinds[kind] += 1
            self._examples[kind] = min(key, self._examples.get(kind, key))

    def update(self, other: "LeftOut") -> None:
        self.kinds += other.kinds
        self._examples = other._examples | self._examples

    def summary(self) -> str:
        """Return counts and an example, as in "(.gif: 2, .txt: 1), such as a/1.gif"."""
        common = sorted(self.kinds, key=lambda kind: (-self.kinds[kind], kind))[:5]
        counts = ", ".join(f"{kind}: {self.kinds[kind]:,}" for kind in common)
        return f"({counts}), such as {self._examples[common[0]]}"

    def notes(self, what: str, advice: str = "") -> list[str]:
        """Return a note if anything was left out. `what` reads like "file(s) are not Parquet"."""
        if not self.kinds:
            return []
        return [
            f"{self.kinds.total():,} {what} and are left out {self.summary()}. {advice}".strip()
        ]
