"""What datasets with one sample per file share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dlexp.contracts import Ranges, Read, Source, Store, Task, WholeFile
from dlexp.index import Index

_SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "@eaDir", "$RECYCLE.BIN"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def list_files(store: Store) -> dict[str, int]:
    """Return each file's size. If the path names one file, its key is empty."""
    own = store.file_size()
    return {"": own} if own is not None else dict(store.list(is_clutter))


@dataclass(frozen=True)
class PerFile(Source):
    """Part of a `Source`, over an index of keys and their `size`."""

    index: Index

    def blocks(self) -> Ranges:
        ids = np.arange(len(self.index.arrays["key_offsets"]) - 1, dtype=np.int64)
        return Ranges(ids, ids + 1)

    def split(self, start: int, stop: int) -> Sequence[Task]:
        return (Task(start, stop),)

    def reads(self, task: Task) -> Sequence[Read]:
        size = self.index.arrays["size"].item(task.start)
        return (WholeFile(self.index.key(task.start), 0, size),)
