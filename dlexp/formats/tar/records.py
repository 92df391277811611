"""WebDataset's tar shards: members whose names agree up to the first dot are one sample."""

import posixpath
import tarfile
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dlexp.contracts import Bytes, Ranges, Read, Store, Task
from dlexp.errors import BadFiles, SampleError, UsageError
from dlexp.formats.base import Listed, Values, runs_within
from dlexp.formats.members import Members, MemberTable
from dlexp.formats.notes import LeftOut
from dlexp.formats.tar.entries import Entry, entries_of, refuse_compressed
from dlexp.formats.tar.samples import Shard, by_key
from dlexp.index import Index, pack_keys, pack_versions
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_AT_ONCE = 16
_RUN_BYTES, _RUN = 1 << 20, 8
_GAP = 4096  # bytes of headers and padding between two members, which are read with them


def _entries(store: Store, sizes: dict[str, int], key: str) -> list[Entry] | str:
    try:
        entries = entries_of(store, key, sizes[key])
    except tarfile.TarError as error:
        return f"{store.where(key)} is no whole, uncompressed tar file: {error}."
    except SampleError as error:
        return str(error)
    if link := next((entry for entry in entries if not entry.has_bytes), None):
        return f"In {store.where(key)}, {link.name} is a link, or sparse. Use tar --dereference."
    return entries


def _ending(entry: Entry) -> str:
    return posixpath.basename(entry.name).partition(".")[2]


def list_tar(store: Store, sizes: dict[str, int], options: "Records") -> Listed:
    refuse_compressed(store, sizes)
    keys, versions = list(sizes), store.versions(list(sizes))
    table, names, firsts, others = MemberTable(), list[str](), [0], LeftOut()
    bad: dict[str, str] = {}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for key, entries in zip(keys, pool.map(partial(_entries, store, sizes), keys), strict=True):
            if isinstance(entries, str):
                bad[key] = entries
                continue
            others.update(LeftOut(entry.name for entry in entries if not _ending(entry)))
            groups = by_key([entry for entry in entries if _ending(entry)], Shard())
            for group in sorted(groups, key=lambda group: group[0].offset):
                table.add((_ending(entry), entry.offset, entry.size) for entry in group)
                names.append(group[0].name[: -len(_ending(group[0])) - 1])
            firsts.append(table.samples)
    if bad:
        raise BadFiles(bad)
    if not names:
        raise UsageError(f"No samples in the {len(keys)} .tar file(s) of {store.where()}.")
    fields, arrays, facts = table.select(options, store.where())
    mean = max(arrays["members"][..., 2].clip(0).sum() / len(names), 1)
    facts |= {"shards": keys, "run": int(np.clip(_RUN_BYTES // mean, 1, _RUN))}
    arrays |= {"firsts": np.array(firsts), **pack_versions(versions), **pack_keys(names)}
    return Listed(fields, arrays, others.notes("member(s) have no ending"), facts)


def open_tar(index: Index, facts: dict[str, Any]) -> "Tar":
    return Tar(index, facts)


class Tar(Members):
    def blocks(self) -> Ranges:
        return runs_within(self.index.arrays["firsts"], self.facts["run"])

    def _shard(self, sample: int) -> str:
        shard: str = self.facts["shards"][
            bisect_right(self.index.arrays["firsts"].data, sample) - 1
        ]
        return shard

    def _spans(self, members: list[list[list[int]]]) -> list[list[int]]:
        spans: list[list[int]] = []
        for offset, size in sorted(m[1:] for own in members for m in own if self.is_read(m[2])):
            if spans and offset - spans[-1][1] <= _GAP:
                spans[-1][1] = offset + size
            else:
                spans.append([offset, offset + size])
        return spans

    def reads(self, task: Task) -> Sequence[Read]:
        key, members = self._shard(task.start), self.index.arrays["members"][slice(*task)].tolist()
        return [Read(key, start, stop - start) for start, stop in self._spans(members)]

    def values(self, task: Task, data: Sequence[Bytes], epoch: int, tally: Tally) -> Values:
        members = self.index.arrays["members"][slice(*task)].tolist()
        starts = [start for start, _ in self._spans(members)]

        def content(offset: int, size: int) -> memoryview | None:
            if not self.is_read(size):
                return None
            span = bisect_right(starts, offset) - 1
            return memoryview(data[span])[offset - starts[span] :][:size]

        found = [[content(offset, size) for _, offset, size in own] for own in members]
        return self.gathered(task.start, members, found)

    def place(self, sample: int) -> str:
        return f"{self.index.key(sample)} in {self._shard(sample) or 'the shard'}"
