"""Any files, read whole and not decoded: what the storage alone can do."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from dlexp.contracts import UNKNOWN_LENGTH, Bytes, Context, Dataset, Read, Rows, Scope, Store, Task
from dlexp.contracts.text import TEXT, Text
from dlexp.errors import SampleError, UsageError
from dlexp.formats.lists import index_list
from dlexp.formats.notes import mixed_splits
from dlexp.formats.per_file import PerFile, is_clutter
from dlexp.index import Index, pack_keys
from dlexp.runtime.memory import page_aligned
from dlexp.tally import Tally


class Files(Dataset):
    list: Text | None = None
    delimiter: Annotated[str, Field(pattern=r"^(auto|tab|space|[^\"\n])$"), TEXT] = "auto"
    column: Annotated[int, Field(ge=1)] | Annotated[str, Field(min_length=1)] = 1
    windows_paths: bool = False

    def check(self) -> None:
        if self.list is not None and self.path is None:
            raise UsageError("dataset.list needs the folder that its names are in: dataset.path.")

    def index(self, store: Store) -> Index:
        if self.list is not None:
            return index_list(
                self.list,
                self.delimiter,
                store.where(),
                self.column,
                self.windows_paths,
                partial(_exists, store),
            )
        entries = sorted(store.list(is_clutter))
        if not entries:
            raise UsageError(
                f"No files in {store.where()}: it is empty or does not exist. Check dataset.path."
            )
        sizes = np.array([size for _, size in entries], np.int64)
        keys = [key for key, _ in entries]
        return Index({"size": sizes} | pack_keys(keys), mixed_splits(keys))

    def open(self, index: Index, context: Context) -> "FileSource":
        return FileSource(index, self.list)


def _exists(store: Store, key: str) -> bool:
    try:
        store.read_whole(key, page_aligned, Tally())
    except SampleError:
        return False
    return True


@dataclass(frozen=True)
class FileSource(PerFile):
    list: str | None
    sample_bytes: int | None = 16

    @property
    def details(self) -> dict[str, str]:  # type: ignore[override]
        return {}

    def reads(self, task: Task) -> Sequence[Read]:
        if self.list is None:
            return super().reads(task)
        origin = f"line {self.index.arrays['line'][task.start]} of {self.list}"
        return (Read(self.index.key(task.start), 0, UNKNOWN_LENGTH, origin),)

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        return {"id": np.array([task.start], np.int64), "size": np.array([len(data[0])], np.int64)}
