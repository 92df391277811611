"""Any files, read whole and not decoded: what the storage alone can do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dlexp.contracts import Bytes, Context, Dataset, Rows, Scope, Store, Task
from dlexp.datasets.per_file import PerFile, is_clutter
from dlexp.errors import UsageError
from dlexp.index import Index, pack_keys


class Files(Dataset):
    def index(self, store: Store) -> Index:
        entries = sorted(store.list(is_clutter))
        if not entries:
            raise UsageError(
                f"No files in {store.where()}: it is empty or does not exist. Check dataset.path."
            )
        sizes = np.array([size for _, size in entries], np.int64)
        return Index({"size": sizes} | pack_keys(key for key, _ in entries))

    def open(self, index: Index, context: Context) -> "FileSource":
        return FileSource(index)


@dataclass(frozen=True)
class FileSource(PerFile):
    sample_bytes: int | None = 16

    @property
    def details(self) -> dict[str, str]:
        return {}

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        return {"id": np.array([task.start], np.int64), "size": np.array([len(data[0])], np.int64)}
