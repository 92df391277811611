"""Loose files. Those that share a name, such as a.jpg and a.txt, are one sample."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dlexp.contracts import Bytes, Ranges, Read, Store, Task, WholeFile
from dlexp.errors import UsageError
from dlexp.formats.base import Listed, Values
from dlexp.formats.members import Members, MemberTable
from dlexp.formats.notes import LeftOut, is_no_data, mixed_splits
from dlexp.index import Index, pack_keys
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_LAST_ENDING = re.compile(r"\.([^./]+(\.(gz|zstd?|xz|bz2))?)$", re.IGNORECASE)


def _endings(keys: list[str]) -> Iterator[str]:
    """Yield each key's. It is long, as in a.seg.png, only if most samples have that very one."""
    long = [posixpath.basename(key).partition(".")[2] for key in keys]
    names = len({key.removesuffix(ending) for key, ending in zip(keys, long, strict=True)})
    counts = Counter(long)
    for key, ending in zip(keys, long, strict=True):
        is_usual = counts[ending] > max(names / 2, 1) and not ending.partition(".")[0].isdigit()
        found = _LAST_ENDING.search(key)
        yield ending if is_usual or not found else found[1]


def list_folder(store: Store, sizes: dict[str, int], options: "Records") -> Listed:
    samples: defaultdict[str, list[tuple[str, int, int]]] = defaultdict(list)
    if "" in sizes:
        last = _LAST_ENDING.search(store.where())
        samples[""].append((last[1] if last else "bytes", 0, sizes[""]))
    others, keys = LeftOut(), sorted(key for key in sizes if key and not is_no_data(key))
    for key, ending in zip(keys, _endings(keys), strict=True):
        if ending:
            samples[key[: -len(ending) - 1]].append((ending, 0, sizes[key]))
        else:
            others.add(key)
    if not samples:
        raise UsageError(f"No samples in {store.where()}: no file has an ending to name its field.")
    table, names = MemberTable(), sorted(samples)
    for name in names:
        table.add(samples[name])
    fields, arrays, facts = table.select(options, store.where())
    has_any: Any = (arrays["members"][..., 2] >= 0).any(1)
    for at in np.flatnonzero(~has_any).tolist():
        for ending, *_ in samples[names[at]]:
            others.add(f"{names[at]}.{ending}")
    arrays = {"members": arrays["members"][has_any]}
    arrays |= pack_keys(name for name, kept in zip(names, has_any, strict=True) if kept)
    notes = others.notes("file(s) belong to no chosen field") + mixed_splits(keys)
    return Listed(
        fields,
        arrays,
        notes,
        facts | {"file": posixpath.basename(store.where()) if "" in sizes else None},
    )


def open_folder(index: Index, facts: dict[str, Any]) -> "Folder":
    return Folder(index, facts)


class Folder(Members):
    window = 0

    def blocks(self) -> Ranges:
        ids = np.arange(len(self.index.arrays["members"]))
        return Ranges(ids, ids + 1)

    def reads(self, task: Task) -> Sequence[Read]:
        name, endings = self.index.key(task.start), self.facts["endings"]
        return [
            WholeFile(name and f"{name}.{endings[ending]}", 0, size)
            for ending, _, size in self.index.arrays["members"][task.start].tolist()
            if self.is_read(size)
        ]

    def values(self, task: Task, data: Sequence[Bytes], epoch: int, tally: Tally) -> Values:
        members, files = self.index.arrays["members"][task.start].tolist(), iter(data)
        found = [next(files) if self.is_read(size) else None for *_, size in members]
        return self.gathered(task.start, [members], [found])

    def place(self, sample: int) -> str:
        members = self.index.arrays["members"][sample].tolist()
        endings = dict.fromkeys(self.facts["endings"][n] for n, _, size in members if size >= 0)
        return self.facts["file"] or " and ".join(f"{self.index.key(sample)}.{e}" for e in endings)
