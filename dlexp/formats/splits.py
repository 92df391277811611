"""Tell from the names of files and folders that several splits would be read together."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from os.path import commonprefix
from typing import NamedTuple

from dlexp.doubts import doubt

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    "trainval": "trainval",
    **dict.fromkeys(("test", "testing"), "test"),
}
"""Maps the words that people use for a split to one name for each split."""
_JOINED = "(?:data)?sets?|data|splits?|files?|images?|imgs?|samples?|(?-i:[AB])"
"""This pattern matches the suffixes that are joined to a split's name: `trainset`, `testA`."""
SPLIT_WORD = re.compile(
    f"(?<![a-z])({'|'.join(SPLITS)})(?=(?:{_JOINED})?(?![a-z]))", re.IGNORECASE | re.ASCII
)
_SHARD = re.compile(r"(.+?)(\.tfrecords?)?-\d+-of-\d+[^/]*")
"""Matches a shard as Hugging Face and TensorFlow Datasets name it, after its split."""


class _Mark(NamedTuple):
    """The first name in a key that has a word such as `train`, cut into three at that word."""

    folders: tuple[str, ...]
    before: str
    word: str
    after: str
    is_folder: bool

    @property
    def path(self) -> str:
        return "/".join([*self.folders, self.before + self.word + self.after])

    @property
    def shape(self) -> str:
        """The letters around the word, which `seg_train` and `seg_test` have in common."""
        return re.sub(r"[\W\d_]", "", self.before + self.after).lower()


def splits_named_by(text: str) -> set[str]:
    """Return the splits whose words occur in a text."""
    return {SPLITS[word.lower()] for word in SPLIT_WORD.findall(text)}


def training_twins(path: str, depth: int) -> list[str]:
    """Given the path of a validation or test split, return the likely paths of its training split.

    Args:
        path: A file or folder, as in `training_twins("/data/seg_test", 1)`. The result is empty if
            it names no such split.
        depth: How many of the last names in the path may tell the split.
    """
    names = "/".join(path.split("/")[-depth:])
    above, splits = path.removesuffix(names), splits_named_by(names)
    if not splits or "train" in splits:
        return []

    def in_the_case_of(word: str, found: re.Match[str]) -> str:
        if found[0].islower():
            return word
        return word.upper() if found[0].isupper() else word.title()

    words = ("train", "training")
    return [above + SPLIT_WORD.sub(partial(in_the_case_of, word), names) for word in words]


def _mark(key: str, start: int) -> _Mark | None:
    if (found := SPLIT_WORD.search(key, start)) is None:
        return None
    *folders, before = key[: found.start()].split("/")
    after, slash, _ = key[found.end() :].partition("/")
    return _Mark(tuple(folders), before, found[0], after, bool(slash))


def mixed_splits(keys: Iterable[str], are_samples: bool = False, folder: str = "") -> list[str]:
    """Return a warning if the keys belong to several splits, with a pattern that picks one.

    The warning is a doubt: see `dlexp.doubts`.

    Args:
        keys: The files that are read.
        are_samples: Whether each file is one sample, and not a shard of many. Such names often
            describe the content, as `bullet_train` and `test_tube` do. So they count only if most
            files are marked alike, and a file's own name does not count inside a subfolder.
        folder: The path that the keys are relative to. If the files' folder is called `train`,
            names that are unlike each other, as `human_eval` and `unit_test_gen` are, do not count.

    Example:
        notes += mixed_splits(["data/train-0.parquet", "data/test-0.parquet"])
    """
    keys = list(keys)
    found = _mixture(keys, are_samples, folder) or _shards_of_other_names(keys)
    return _pattern_doubt(*found) if found else []


def mixed_splits_in_table(keys: Iterable[str], folder: str) -> list[str]:
    """Do as `mixed_splits` does, for samples' files that one metadata table names.

    The pattern's first name has a wildcard, as in `trai?`, so that the table's folder is listed.
    """
    if not (found := _mixture(keys, True, folder)):
        return []
    splits, pattern = found
    first, slash, rest = pattern.partition("/")
    if not re.search(r"[*?{]", first):
        pattern = f"{first[:-1]}?{slash}{rest}"
    return _pattern_doubt(splits, pattern)


def _pattern_doubt(splits: str, pattern: str) -> list[str]:
    text = f"Files of {splits}. To read one, end dataset.path in a pattern such as /{pattern}."
    return [doubt("splits", text)]


def mixed_splits_in_tars(tars: Iterable[str], members: Iterable[str]) -> list[str]:
    """Return a doubt if the members of tar files belong to several splits.

    Args:
        tars: The tar files. If their own names tell the splits apart, `mixed_splits` says so.
        members: The samples' names, as in `mixed_splits_in_tars(["a.tar"], ["train/0", "val/0"])`.
    """
    found = _mixture((name.removeprefix("./") for name in members), are_samples=True)
    if not found or _mixture(tars, are_samples=False):
        return []
    splits, pattern = found
    text = (
        f"Tar members of {splits}. To read one, give only tar files that hold no other split, or "
        f"unpack them and give the folder, with a pattern such as /{pattern}."
    )
    return [doubt("splits", text)]


def _mixture(keys: Iterable[str], are_samples: bool, folder: str = "") -> tuple[str, str] | None:
    """Return words on the splits and a pattern that picks one, or None if they are not mixed."""
    keys = list(keys)
    start = commonprefix(keys).rfind("/") + 1  # noqa: RUF071 (it is cut at a slash)
    counts: defaultdict[str, int] = defaultdict(int)
    for key in keys:
        end = key.rfind("/") + 1
        counts[key[:end] if are_samples and end > start else key] += 1
    # Searching one long text is quick, and rules out most datasets of millions of files.
    text = "\n".join(counts).lower()
    if len({split for word, split in SPLITS.items() if word in text}) < 2:
        return None
    marks: defaultdict[str, set[_Mark]] = defaultdict(set)
    marked = 0
    for name, count in counts.items():
        if mark := _mark(name, start):
            marks[SPLITS[mark.word.lower()]].add(mark)
            marked += count
    if len(marks) < 2:
        return None
    shapes = [shape for own in marks.values() for shape in {mark.shape for mark in own}]
    are_unlike = len(set(shapes)) == len(shapes)
    if are_samples and marked < len(keys) and (marked * 2 <= len(keys) or are_unlike):
        return None
    parent = (keys[0][:start] or folder).rstrip("/").rpartition("/")[2].lower()
    if are_unlike and parent in SPLITS and not {"train", SPLITS[parent]} & marks.keys():
        return None
    examples = " and ".join(sorted(min(mark.path for mark in own) for own in marks.values()))
    first = min(marks, key=lambda split: (not split.startswith("train"), split))
    return f"{len(marks)} splits are read together: {examples}", _pattern(marks[first])


def _shards_of_other_names(keys: list[str]) -> tuple[str, str] | None:
    """Do as `_mixture` does, for other-00000-of-00001 beside train-00000-of-00001.

    In such names, whatever stands in the place of a known split is a split too.
    """
    shards = {key: found[1] for key in keys if "-of-" in key and (found := _SHARD.fullmatch(key))}
    marks = {key: mark for key in shards if (mark := _mark(key, key.rfind("/") + 1))}
    stems = {shards[key]: m.word for key, m in marks.items() if shards[key].endswith(m.word)}
    unknown = sorted({stem for key, stem in shards.items() if key not in marks})
    for stem, word in sorted(stems.items()):
        start = stem.removesuffix(word)
        if others := [s for s in unknown if s.startswith(start) and "/" not in s[len(start) :]]:
            names = " and ".join([stem, *others[:4]])
            own = {mark for mark in marks.values() if mark.word == word}
            return f"{len(others) + 1} splits are read together: {names}", _pattern(own)
    return None


def _pattern(marks: set[_Mark]) -> str:
    """Return a glob that matches all of one split's files, and is as narrow as they allow."""

    def common(texts: Iterable[str]) -> str | None:
        distinct = set(texts)
        return re.sub(r"[][{}*]", "?", distinct.pop()) if len(distinct) == 1 else None

    folders = ["**"]
    if len({len(mark.folders) for mark in marks}) == 1:
        levels = zip(*(mark.folders for mark in marks), strict=True)
        folders = [common(level) or "*" for level in levels]
    if (before := common(mark.before for mark in marks)) is None:
        before = "*" + (common(mark.before[-1:] for mark in marks) or "")
    words = sorted({mark.word for mark in marks})
    word = words[0] if len(words) == 1 else f"{{{','.join(words)}}}"
    after = common(mark.after for mark in marks)
    if after is None or (after and not all(mark.is_folder for mark in marks)):
        joined = common(re.split("[^A-Za-z]", mark.after)[0] for mark in marks)
        following = joined or common(mark.after[:1] for mark in marks) or ""
        after = "*" if following.isdigit() else f"{following}*"
    return "/".join([*folders, before + word + after])
