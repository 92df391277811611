"""Compare the version of each file that is read with the version that was listed.

A version is a text that changes with a file's content, such as its size and ETag. An index holds
versions in one of two forms:

- `versions` maps the keys of files that were indexed from their content, such as shards, to their
  versions. Stale offsets would cut wrong samples out of such a file, so every read is checked,
  even if that takes a request of its own.
- `versions_listed` has one 64-bit stamp for each listed file, since there may be millions. Such
  a file is checked whenever the store's reply tells its version.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from email.utils import parsedate_to_datetime
from itertools import takewhile
from typing import TYPE_CHECKING
from zlib import crc32

import numpy as np

from dlexp.errors import SampleError
from dlexp.index import MANIFEST_PATH, STAMPS, Array, Index

if TYPE_CHECKING:
    from dlexp.contracts import Store


def stamp(key: str, version: str) -> int:
    """Return a checksum of the key in the upper 32 bits, and one of the version in the lower."""
    if version.endswith(("Z", "GMT")):
        version = _in_whole_seconds(version)
    return crc32(key.encode("utf-8", "surrogateescape")) << 32 | crc32(version.encode())


def _in_whole_seconds(version: str) -> str:
    """Spell a size and a time alike for a listing (ISO 8601) and a reply (an HTTP date)."""
    size, _, time = version.partition(" ")
    parse = datetime.fromisoformat if time.endswith("Z") else parsedate_to_datetime
    try:
        return f"{size} {int(parse(time).timestamp())}"
    except ValueError:  # it is an ETag that happens to end so
        return version


def pack_stamps(stamps: "array[int] | Array") -> dict[str, Array]:
    """Return the stamps of a listing as an array of an index."""
    return {STAMPS: np.sort(np.frombuffer(stamps, np.uint64))}


class Versions(Mapping[str, str]):
    """The versions that a dataset's files had when they were listed. Picklable and thread-safe.

    As a mapping, it holds the files that were indexed from their content. `Versions()` checks
    nothing.
    """

    def __init__(self, indexed: Mapping[str, str] | None = None, index: Index | None = None):
        self._indexed = dict(indexed or {})
        self._index = index
        arrays = index.arrays if index else {}
        self._stamps: Array = arrays.get(STAMPS, np.zeros(0, np.uint64))
        self._stamp_view = self._stamps.data  # NumPy's indexing is too slow for a single search
        self._manifest = arrays[MANIFEST_PATH].item() if MANIFEST_PATH in arrays else None
        self._verdicts: dict[str, tuple[str, bool]] = {}
        """This maps a key to the latest replied version that differed from the listing, and to
        whether the store then confirmed that the file was unchanged."""
        self._replies_match_listing = True

    @classmethod
    def of(cls, index: Index, store: "Store", listed_here: bool = True) -> "Versions":
        """Return the index's versions.

        If another node made the index (`listed_here=False`), this node's copies of the files have
        other times, so their versions are taken anew from `store`.
        """
        if listed_here:
            return cls(index.versions, index)
        return cls(store.versions(list(index.versions)) if index.versions else None)

    def __reduce__(self) -> tuple[type["Versions"], tuple[Mapping[str, str], Index | None]]:
        return Versions, (self._indexed, self._index)

    def __getitem__(self, key: str) -> str:
        return self._indexed[key]

    def __contains__(self, key: object) -> bool:
        return key in self._indexed

    def __iter__(self) -> Iterator[str]:
        return iter(self._indexed)

    def __len__(self) -> int:
        return len(self._indexed)

    def check_reply(self, store: "Store", key: str, version: str) -> None:
        """Raise `SampleError` if a read that came with this version is not of the listed file."""
        is_indexed = key in self._indexed
        if not (is_indexed or self._replies_match_listing) or self._matches(key, version):
            return
        # Some servers spell a version in one way in a listing and in another in a reply. So the
        # store is asked again, once for each version that a file's replies come with.
        known, unchanged = self._verdicts.get(key, (None, False))
        if known != version:
            now = store.versions([key]).get(key)
            unchanged = now is not None and self._matches(key, now)
            self._verdicts[key] = version, unchanged
            if unchanged and not is_indexed:  # asking about every small file would halve the speed
                self._replies_match_listing = False
        if not unchanged:
            raise self._changed(store, key)

    def check_store(self, store: "Store", keys: Sequence[str] | None = None) -> None:
        """Ask the store, and raise `SampleError` if a file that was indexed has changed or gone.

        Called after a read, this proves that the read gave no new bytes. `keys` defaults to all.
        """
        keys = [key for key in (self if keys is None else keys) if key in self._indexed]
        now = store.versions(keys) if keys else {}
        for key in keys:
            if now.get(key) != self._indexed[key]:
                raise self._changed(store, key)

    def count_unchanged(self, keys: Sequence[str], versions: Sequence[str]) -> int:
        """Return how many files at the start of `keys` are known to have their listed versions."""
        if not len(self._stamps) or not keys:
            return len([*takewhile(bool, map(self._matches, keys, versions))])
        stamps = np.array([*map(stamp, keys, versions)], np.uint64)
        found = self._stamps.take(self._stamps.searchsorted(stamps), mode="clip") == stamps
        return len(keys) if found.all() else int(found.argmin())

    def _matches(self, key: str, version: str) -> bool:
        """Return False only if the key was listed with another version."""
        if key in self._indexed:
            return version == self._indexed[key]
        stamps = self._stamp_view
        if not stamps:
            return True
        wanted = stamp(key, version)
        at = bisect_left(stamps, wanted)
        neighbours = stamps[max(at - 1, 0) : at + 1].tolist()
        return wanted in neighbours or all(other >> 32 != wanted >> 32 for other in neighbours)

    def _changed(self, store: "Store", key: str) -> SampleError:
        remedy = "Open the dataset again."
        if self._manifest:
            remedy = f"Delete the manifest {self._manifest}, and open the dataset again."
        return SampleError(f"{store.where(key)} has changed since it was listed. {remedy}")
