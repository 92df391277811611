"""Number an image dataset's classes, and warn where the numbers may not be the intended ones."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from dlexp.contracts import Store
from dlexp.errors import DlexpError, UsageError
from dlexp.formats.notes import SPLITS
from dlexp.formats.scan import is_clutter

Classes = str | Sequence[str] | None
"""`dataset.classes`: the names, a file of them, or a folder with a subfolder for each."""
_NO_CLASS = {"images", "image", "imgs", "img", "jpegimages", "data"}


def subfolders(store: Store) -> list[str]:
    names = store.folders()
    if names is None:
        names = [key.partition("/")[0] for key, _ in store.list(is_clutter) if "/" in key]
    return sorted({name for name in names if name and not is_clutter(name)})


def given_labels(
    store: Store, classes: str | Sequence[str], found: Collection[str]
) -> dict[str, int]:
    """The label of each class that `dataset.classes` names. The data has those in `found`."""
    if not isinstance(classes, str):
        names = list(classes)
    elif os.path.isfile(file := os.path.expanduser(classes)):
        names = _lines(file)
        if not set(names) & set(found):  # such as ImageNet's "n01440764 tench, Tinca tinca"
            names = [re.split(r"[\s,;]", name)[0] for name in names]
    else:
        other = store.open_other(classes)
        names = subfolders(other) if other else []
    if not names:
        raise UsageError(
            f"dataset.classes={classes} names no class. Give a list, a file on this machine with "
            "a name on each line, or a folder of class folders on the same storage."
        )
    if not set(names) & set(found):
        raise UsageError(
            f"dataset.classes has such names as {names[0]}, and none of the data's classes, "
            f"such as {min(found)}."
        )
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"dataset.classes names {twice[0]} twice.")
    return {name: label for label, name in enumerate(names)}


def _lines(file: str) -> list[str]:
    try:
        data = Path(file).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read dataset.classes={file}: {error}.") from None
    return [line.strip() for line in text.splitlines() if line.strip()]


def unused_classes(labels: dict[str, int], found: Collection[str]) -> list[str]:
    """A note, which also gives away a title line in a file of names."""
    if not (unused := [name for name in labels if name not in found]):
        return []
    return [
        f"{len(unused):,} class(es) of dataset.classes have no images here, such as {unused[0]}."
    ]


def doubts(store: Store, classes: list[str], folders: set[str]) -> list[str]:
    """Warnings on labels that count `classes`, which are those of `folders` that hold images."""
    notes = []
    every = folders | {name for name in store.folders() or () if name and not is_clutter(name)}
    if empty := sorted(every - set(classes)):
        notes.append(f"{len(empty)} folder(s) without images get no label, such as {empty[0]}.")
        if empty[0] < classes[-1]:
            notes[0] += (
                " If that is a class, the labels after it shift: set dataset.classes to a folder "
                "or list of all classes."
            )
    elif missing := _missing_from_training(store, classes):
        notes.append(missing)
    splits = [name for name in classes if name.lower() in SPLITS]
    # "train" is also a vehicle, in a long list of classes.
    if len(splits) * 2 > len(classes) or all(name.lower() in _NO_CLASS for name in classes):
        notes.append(
            f"The folders of {store.where()} do not look like classes, but they give the labels: "
            f"{', '.join(classes[:5])}. Set dataset.path to a folder that has one for each class."
        )
    return notes


def _missing_from_training(store: Store, classes: list[str]) -> str | None:
    """For a validation or test folder: a warning, if the `train` beside it has more classes."""
    parent, _, name = store.where().rpartition("/")
    if SPLITS.get(name.lower(), "train") == "train":
        return None
    with suppress(DlexpError):  # there need be no such folder, nor leave to look at it
        train = store.open_other(f"{parent}/train")
        theirs = subfolders(train) if train else []
        if set(classes) < set(theirs) and theirs[: len(classes)] != classes:
            absent = sorted(set(theirs) - set(classes))
            return (
                f"{len(absent)} class(es) of {parent}/train are missing here, such as {absent[0]}, "
                f"so the labels after it shift. Set dataset.classes={parent}/train."
            )
    return None
