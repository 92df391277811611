"""What every dataset says of the files that it leaves out, and of splits that it mixes."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""From the names that people give a split to one of three."""
_SPLIT = re.compile(f"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])", re.IGNORECASE | re.ASCII)
_NO_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|rst|txt))?|thumbs\.db|desktop\.ini", re.IGNORECASE
)


def is_no_data(key: str) -> bool:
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
        """Such as "(.gif: 2, .txt: 1), such as a/1.gif"."""
        common = sorted(self.kinds, key=lambda kind: (-self.kinds[kind], kind))[:5]
        counts = ", ".join(f"{kind}: {self.kinds[kind]:,}" for kind in common)
        return f"({counts}), such as {self._examples[common[0]]}"

    def notes(self, what: str, advice: str = "") -> list[str]:
        """One sentence if anything was left out. `what` is such as "file(s) are not Parquet"."""
        if not self.kinds:
            return []
        return [
            f"{self.kinds.total():,} {what} and are left out {self.summary()}. {advice}".strip()
        ]


def mixed_splits(keys: Iterable[str]) -> list[str]:
    """A note, if the names at the top of the folder tell of more than one split."""
    examples: dict[str, str] = {}
    for name in {key.partition("/")[0] for key in keys}:
        if found := _SPLIT.search(name):
            split = SPLITS[found[1].lower()]
            examples[split] = min(name, examples.get(split, name))
    if len(examples) < 2:
        return []
    example = examples.get("train") or min(examples.values())
    start = example[: found.end()] if (found := _SPLIT.search(example)) else example
    names = " and ".join(sorted(examples.values()))
    return [
        f"Files of {len(examples)} splits are read together: {names}. "
        f"To read one, end dataset.path in a pattern such as /{start}*."
    ]
