"""Recognise the backups, unfinished downloads, caches and indexes that tools leave beside data."""

import re
from collections.abc import Callable, Mapping

from dlexp.formats.compression import without_ending

_SHARD = r"\.(?:jsonl|ndjson|tar|parquet|tfrecords?|arrow|h5|hdf5)"
_USUAL_ENDINGS = (".jpg", ".JPEG", ".jpeg", ".png", ".txt", ".cls", ".wav", ".flac", ".npy")
"""Most files of a large folder end like this, and can skip the regular expressions."""
_ALWAYS = re.compile(
    r"(\.(bak|backup|tmp|temp|swp|lock|cache|partial|incomplete|crdownload|aria2)|~"
    r"|\.\w+\.(old|orig|part|download)|(^|/)cache-[0-9a-f]{16}\w*\.arrow)$",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"(.+\.[a-z]\w*)\.\d{1,2}", re.IGNORECASE | re.DOTALL)
_DERIVED = re.compile(rf"(.+?{_SHARD})[.~_-][^/]+", re.IGNORECASE | re.DOTALL)
_COPY = re.compile(rf"(.+?)(?: ?\(\d+\)|(?: -)? copy(?: \d+)?)({_SHARD}[^/]*)", re.IGNORECASE)
_COMPARED_BYTES = 1 << 16


def find_leftovers(sizes: Mapping[str, int], start: Callable[[str, int], bytes]) -> set[str]:
    """Return the keys of backups, copies and the like, or an empty set if all files are such.

    Args:
        sizes: The size of each file, by key, in sorted order.
        start: Given a key and a length, returns that many of the file's first bytes.

    Example:
        find_leftovers({"a.tar": 10240, "a.tar.1": 10240}, files.start)  # {"a.tar.1"}
    """
    leftovers, unpacked = set(), set()
    for key in sizes:
        if key.endswith(_USUAL_ENDINGS) and ".idx." not in key:
            continue
        if _is_temporary(key) or _has_original(key, sizes) or _is_copy(key, sizes, start):
            leftovers.add(key)
        elif (plain := _unpacked_name(key)) != key:
            if plain in sizes or plain in unpacked:
                leftovers.add(key)
            unpacked.add(plain)
    return leftovers if len(leftovers) < len(sizes) else set()


def _is_temporary(key: str) -> bool:
    return "_temporary" in key.split("/") or _ALWAYS.search(key[-80:]) is not None


def _unpacked_name(key: str) -> str:
    return f"{key[:-4]}.tar" if key.endswith(".tgz") else without_ending(key)


def _has_original(key: str, sizes: Mapping[str, int]) -> bool:
    """Return whether the key extends another file's, as `a.tar.1` and `a.jsonl.idx` do."""
    found = (pattern.fullmatch(key) for pattern in (_NUMBERED, _DERIVED))
    return any(match and match[1] in sizes for match in found)


def _is_copy(key: str, sizes: Mapping[str, int], start: Callable[[str, int], bytes]) -> bool:
    """Return whether a shard such as `a (1).tar` has the size and the first bytes of `a.tar`."""
    if "(" not in key and "opy" not in key:
        return False
    if not (match := _COPY.fullmatch(key)) or sizes.get(match[1] + match[2]) != sizes[key]:
        return False
    return start(key, _COMPARED_BYTES) == start(match[1] + match[2], _COMPARED_BYTES)
