"""List an image folder in the order, and with the labels, of torchvision's `ImageFolder`."""

import posixpath
from collections import Counter

import numpy as np

from dlexp.contracts import Store
from dlexp.datasets.per_file import is_clutter
from dlexp.errors import UsageError
from dlexp.index import Index, pack_keys

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def index_images(store: Store) -> Index:
    sizes: dict[str, int] = {}
    others: Counter[str] = Counter()
    folders: set[str] = set()
    for key, size in store.list(is_clutter):
        if "/" in key:
            folders.add(_class_of(key))
        if key.lower().endswith(EXTENSIONS):
            sizes[key] = size
        else:
            others[posixpath.splitext(key)[1].lower() or "no extension"] += 1
    if not sizes:
        raise UsageError(_nothing_found(store, others))

    keys = [key for key in sizes if "/" in key] or list(sizes)
    keys.sort(key=lambda key: (_class_of(key), *posixpath.split(key)))
    classes = sorted({_class_of(key) for key in keys})
    labels = {name: label if name else -1 for label, name in enumerate(classes)}

    notes = []
    if "" in labels:
        notes.append(f"{store.where()} has no class folders, so every label is -1.")
    elif loose := len(sizes) - len(keys):
        notes.append(
            f"{loose} image(s) beside the class folders are left out, as ImageFolder does."
        )
    if empty := sorted(folders - labels.keys()):
        notes.append(f"{len(empty)} folder(s) without images get no label, such as {empty[0]}.")
    arrays = {
        "size": np.array([sizes[key] for key in keys], np.int64),
        "label": np.array([labels[_class_of(key)] for key in keys], np.int64),
    }
    return Index(arrays | pack_keys(keys), notes)


def _class_of(key: str) -> str:
    folder, slash, _ = key.partition("/")
    return folder if slash else ""


def _nothing_found(store: Store, others: Counter[str]) -> str:
    if not others:
        return f"No images in {store.where()}: it is empty or does not exist. Check dataset.path."
    kinds = ", ".join(f"{kind}: {count}" for kind, count in others.most_common(5))
    return (
        f"No images in {store.where()}: it holds {others.total()} other file(s) ({kinds}). "
        f"Images end in {', '.join(EXTENSIONS)}. Check dataset.path."
    )
