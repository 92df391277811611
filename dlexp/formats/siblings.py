"""Find the data files whose ending differs from the others', as b.record beside a.tfrecord."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from heapq import nlargest
from itertools import compress

from dlexp.errors import SampleError
from dlexp.formats.compression import without_ending
from dlexp.formats.notes import is_no_data
from dlexp.formats.scan import Files

_PROBED, _AT_ONCE = 8, 8


def find_siblings(
    files: Files, named: set[str], is_sibling: Callable[[Files, str, str], bool]
) -> set[str]:
    """Return the keys of further files that hold samples like those of the `named` files.

    A file with the stem of a named one is a second export of it, and is no sibling. A million
    pictures may lie beside the data, so an ending is passed over if none of its largest files fits.

    Args:
        files: The listing.
        named: The keys of the files whose names show the format.
        is_sibling: The format's `Format.is_sibling`.

    Example:
        find_siblings(files, {"a.tfrecord"}, TFRecord.is_sibling)  # {"b.record"}
    """
    stems, example = set(map(_stem, named)), max(sorted(named), key=files.sizes.__getitem__)
    by_ending = defaultdict(list)
    for key, size in files.sizes.items():
        if size and key not in named and not is_no_data(key) and _stem(key) not in stems:
            by_ending[posixpath.splitext(key)[1].rstrip("0123456789")].append(key)

    def fits(key: str) -> bool:
        try:
            return is_sibling(files, key, example)
        except SampleError:  # An unreadable file stays left out, with a note.
            return False

    siblings: set[str] = set()
    for keys in by_ending.values():
        if any(map(fits, nlargest(_PROBED, keys, key=files.sizes.__getitem__))):
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                siblings.update(compress(keys, pool.map(fits, keys)))
    return siblings


def _stem(key: str) -> str:
    return posixpath.splitext(without_ending(key))[0]
