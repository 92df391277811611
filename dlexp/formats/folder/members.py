"""Loose files. Those that share a name, such as a.jpg and a.txt, are one sample."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dlexp.contracts import Bytes, Read, Scope, Task, WholeFile
from dlexp.errors import UsageError
from dlexp.fields import Values
from dlexp.formats.base import Listed, Singles
from dlexp.formats.members import Members, MemberTable
from dlexp.formats.notes import LeftOut, is_no_data
from dlexp.formats.scan import Files
from dlexp.index import pack_keys

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_LAST_ENDING = re.compile(r"\.([^./]+(\.(gz|zstd?|xz|bz2))?)$", re.IGNORECASE)


def _endings(keys: list[str]) -> Iterator[str]:
    """Yield each key's ending. A long one, as in a.seg.png, counts only if most samples have it."""
    long = [posixpath.basename(key).partition(".")[2] for key in keys]
    names = len({key.removesuffix(ending) for key, ending in zip(keys, long, strict=True)})
    counts = Counter(long)
    for key, ending in zip(keys, long, strict=True):
        is_usual = counts[ending] > max(names / 2, 1) and not ending.partition(".")[0].isdigit()
        found = _LAST_ENDING.search(key)
        yield ending if is_usual or not found else found[1]


def _list_folder(files: Files, options: "Records") -> Listed:
    store, sizes = files.store, files.sizes
    samples: defaultdict[str, list[tuple[str, int, int]]] = defaultdict(list)
    if "" in sizes:
        last = _LAST_ENDING.search(store.where())
        samples[""].append((last[1] if last else "bytes", 0, sizes[""]))
    others, keys = LeftOut(), [key for key in sizes if key and not is_no_data(key)]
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
    notes = others.notes("file(s) belong to no chosen field")
    return Listed(
        fields,
        arrays,
        notes,
        facts | {"file": posixpath.basename(store.where()) if "" in sizes else None},
    )


class Folder(Singles, Members):
    """Loose files, each of which is one field of a sample."""

    name = "folder"

    @classmethod
    def list_samples(cls, files: Files, options: "Records") -> Listed:
        return _list_folder(files, options)

    def reads(self, task: Task) -> Sequence[Read]:
        name, endings = self.index.key(task.start), self.facts["endings"]
        return [
            WholeFile(name and f"{name}.{endings[ending]}", 0, size)
            for ending, _, size in self.members[task.start].tolist()
            if self.is_read(size)
        ]

    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        members, files = self.members[task.start].tolist(), iter(data)
        found = [next(files) if self.is_read(size) else None for *_, size in members]
        return self.gathered(task.start, [members], [found])

    def place(self, sample: int) -> str:
        members = self.members[sample].tolist()
        endings = dict.fromkeys(self.facts["endings"][n] for n, _, size in members if size >= 0)
        return self.facts["file"] or " and ".join(f"{self.index.key(sample)}.{e}" for e in endings)
