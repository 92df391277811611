"""Find out whether a folder's files may have changed, at far less cost than listing them again.

A survey is a small snapshot of folder times and checksums. It is taken before a listing and saved
with it. If the store later differs from the survey, the data is listed again, so a false alarm only
costs time.

- On a file system, adding or removing a file changes its folder's modification time. So a check
  takes one `stat` for each folder, and one for each of a sample of the files.
- An object store has no such times. So a check lists the first `MOST_OBJECTS` objects again, and
  the folders at the top.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any
from zlib import crc32

import psutil

from dlexp.contracts import Store
from dlexp.contracts.storage import VersionedEntry
from dlexp.contracts.versions import stamp
from dlexp.runtime import heartbeat
from dlexp.storage.patterns import Pattern

MOST_OBJECTS = 10_000
_SAMPLED_FILES = 1000
_CLOCK_STEP_NS = 3 * 10**9
"""A folder changed less than this long ago could change again and keep the same mtime."""

Survey = dict[str, Any]


def is_partial(survey: Survey) -> bool:
    """Return whether the survey of an object store has left objects out."""
    return bool(survey.get("limit"))


def checksum_of_file(path: str) -> int | None:
    """Return a checksum of a local file's content, or None if the path names no readable file."""
    path, checksum = os.path.expanduser(path), 0
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 22):
                checksum = crc32(block, checksum)
                heartbeat.beat()
    except OSError:
        return None
    return checksum


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


@dataclass(frozen=True)
class Surveyor:
    """Takes and checks the surveys of one store, or of its files that match a pattern."""

    store: Store
    pattern: Pattern | None

    def take(self, whole: bool = False) -> Survey:
        """Return the survey. With `whole`, it covers all objects of an object store."""
        if self.store.local_path("") is None:
            return self._of_objects(None if whole else MOST_OBJECTS)
        return self._of_folders()

    def still_holds(self, survey: Survey) -> bool:
        """Return whether the store shows no sign of a change since the survey was taken."""
        root = self.store.local_path("")
        if root is None:
            return "objects" in survey and survey == self._of_objects(survey["asked"])
        if "folders" not in survey:
            return False
        trust_times = not _is_fuse(root)  # a mounted object store makes up its folders' times
        for folder, (mtime, names) in heartbeat.beating(survey["folders"].items()):
            try:
                if trust_times and os.stat(f"{root}/{folder}").st_mtime_ns == mtime:
                    continue
                if _checksum_of_names(self._children(folder)) != names:
                    return False
            except OSError:
                return False
        return bool(self.store.versions(list(survey["files"])) == survey["files"])

    def _is_chosen(self, key: str) -> bool:
        return self.pattern is None or self.pattern.matches(key)

    def _may_enter(self, folder: str) -> bool:
        return self.pattern is None or self.pattern.may_enter(folder)

    def _of_objects(self, most: int | None) -> Survey:
        entries = self.store.list_some(_is_hidden, self._may_enter)
        listed, checksum, nested = 0, 0, False
        for entry in islice(entries, most):
            key, size = entry
            listed, nested = listed + 1, nested or "/" in key
            if self._is_chosen(key):
                version = entry.version if isinstance(entry, VersionedEntry) else str(size)
                checksum += stamp(key, f"{key} {version}")
        limit = most if listed == most else None
        # Asking a flat folder for its subfolders would list all of it.
        folders = (self.store.folders() or []) if nested else []
        top = sorted(name for name in folders if self._may_enter(name) and not _is_hidden(name))
        return {"objects": checksum, "asked": most, "limit": limit, "top": top}

    def _of_folders(self) -> Survey:
        root, settled = self.store.local_path(""), time.time_ns() - _CLOCK_STEP_NS
        folders: dict[str, tuple[int | None, int]] = {}
        files: list[str] = []
        waiting: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
        while waiting:
            folder, above = waiting.pop()
            try:
                info = os.stat(f"{root}/{folder}")
                if (identity := (info.st_dev, info.st_ino)) in above:  # a link to a folder above
                    continue
                children = list(self._children(folder))
                subfolders = {key for key, entry in children if entry.is_dir()}
            except OSError:  # the listing reports it, unless the dataset ignores that folder
                continue
            mtime = info.st_mtime_ns if info.st_mtime_ns < settled else None
            folders[folder] = mtime, _checksum_of_names(iter(children))
            waiting += [(f"{key}/", above | {identity}) for key in subfolders]
            files += [key for key, _ in children if key not in subfolders]
        sample = files[:: -(-len(files) // _SAMPLED_FILES) or 1]
        return {"folders": folders, "files": self.store.versions(sample)}

    def _children(self, folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield the key and entry of each file or subfolder that can be part of the dataset."""
        with os.scandir(f"{self.store.local_path('')}/{folder}") as scan:
            for entry in heartbeat.beating(scan):
                if not _is_hidden(entry.name) and self._may_enter(key := folder + entry.name):
                    yield key, entry


def _checksum_of_names(children: Iterator[tuple[str, os.DirEntry[str]]]) -> int:
    """Return the sum of the names' checksums, which does not depend on their order."""
    return sum(crc32(key.encode(errors="surrogateescape")) for key, _ in children)


def _is_fuse(folder: str) -> bool:
    path = os.path.realpath(folder) + "/"
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    above = [point for point in mounts if path.startswith(point.rstrip("/") + "/")]
    return bool(above) and "fuse" in mounts[max(above, key=len)]
