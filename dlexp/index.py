"""A dataset's listing, as flat arrays that processes share through memory-mapped files."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

VERSIONS = "versions"
"""Arrays whose names start with this tell which copy was listed, and not which samples it holds."""
STAMPS = "versions_listed"
MANIFEST_PATH = "versions_manifest"
HINTS = "hint_"
"""Arrays whose names start with this are shortcuts, which a listing of the same data may lack."""
CLASSES = "classes"


@dataclass(frozen=True)
class Index:
    arrays: dict[str, Array]
    notes: list[str] = field(default_factory=list)
    """What the user should know about the listing, such as files that were left out."""
    folder: Path | None = None
    """Where the arrays are mapped from. Such an index pickles as this path alone."""

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        if self.folder:  # it is on disk already
            for file in self.folder.glob("*.npy"):
                (folder / file.name).symlink_to(file)
        else:
            for name, array in self.arrays.items():
                np.save(folder / f"{name}.npy", array, allow_pickle=False)
        (folder / "notes.json").write_text(json.dumps(self.notes))

    @classmethod
    def load(cls, folder: Path) -> "Index":
        # `asarray` drops the memmap subclass, which makes every lookup several times slower.
        arrays = {p.stem: np.asarray(np.load(p, mmap_mode="r")) for p in folder.glob("*.npy")}
        return cls(arrays, json.loads((folder / "notes.json").read_text()), folder)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.folder is None:
            return Index, (self.arrays, self.notes)
        return Index.load, (self.folder,)

    def key(self, position: int) -> str:
        """The key that `pack_keys` was given at this position."""
        offsets, text = self._keys
        return str(text[offsets[position] : offsets[position + 1]], "utf-8", "surrogateescape")

    @property
    def described(self) -> dict[str, Array]:
        """The arrays that describe the samples. They are equal for all copies of the data."""
        return {n: a for n, a in self.arrays.items() if not n.startswith((VERSIONS, HINTS))}

    @property
    def versions(self) -> dict[str, str]:
        """What `pack_versions` was given, if anything."""
        return json.loads(self.arrays[VERSIONS].tobytes()) if VERSIONS in self.arrays else {}

    @property
    def classes(self) -> list[str] | None:
        """What `pack_classes` was given, if anything."""
        return json.loads(self.arrays[CLASSES].tobytes()) if CLASSES in self.arrays else None

    @cached_property
    def _keys(self) -> tuple[memoryview, memoryview]:
        """This runs for every sample with the GIL held, and NumPy's indexing is slow."""
        return self.arrays["key_offsets"].data, self.arrays["key_bytes"].data


def pack_keys(keys: Iterable[str]) -> dict[str, Array]:
    """Keys as two arrays of an index."""
    encoded = [key.encode(errors="surrogateescape") for key in keys]
    return {
        "key_bytes": np.frombuffer(b"".join(encoded), np.uint8),
        "key_offsets": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
    }


def pack_versions(versions: Mapping[str, str]) -> dict[str, Array]:
    """`Store.versions` of the files whose content an index describes, taken before reading them.

    With this array in its index, a dataset is not read once such a file has changed.
    """
    return {VERSIONS: np.frombuffer(json.dumps(dict(versions)).encode(), np.uint8)}


def pack_classes(labels: Mapping[str, int]) -> dict[str, Array]:
    """The classes' names, in the order of their labels, as an array of an index."""
    names = sorted(labels, key=labels.__getitem__)
    return {CLASSES: np.frombuffer(json.dumps(names).encode(), np.uint8)}
