"""Check a `Store` against its contract: listing, ranges, threads and errors."""

import os
import pickle
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from dlexp.contracts import Read, Store, WholeFile
from dlexp.errors import SampleError
from dlexp.testing.comparing import expect

_MOST_READ = 64
_ABSENT = "dlexp-check-absent"


def check_store(store: Store, files: Mapping[str, bytes]) -> None:
    """Check a store whose folder holds exactly these files, by key. Nothing is written.

    Args:
        store: The open store. A broken promise raises `AssertionError`.
        files: The bytes that each key should hold.

    Example:
        check_store(Blobs().open("images.db"), {"cats/0.jpg": data})
    """
    expect(any(files.values()), "check_store needs at least one file that is not empty.")
    store.prepare(lambda done: None)
    store = pickle.loads(pickle.dumps(store))
    _check_listing(store, {key: len(data) for key, data in files.items()})
    by_size = sorted(files, key=lambda key: len(files[key]), reverse=True)
    keys = by_size[:: -(-len(files) // _MOST_READ)]
    for key in {keys[0], by_size[-1]}:
        _check_ranges(store, key, files[key])

    def whole(key: str) -> bytes:
        return bytes(store.read(WholeFile(key, 0, len(files[key]))))

    with ThreadPoolExecutor(16) as threads:
        for key, data in zip(keys * 2, threads.map(whole, keys * 2), strict=True):
            expect(data == files[key], f"Read beside other threads, {key} had other bytes.")
    _expect_bad_sample(store, Read(_ABSENT, 0, 5), "a key that does not exist")
    past_the_end = Read(keys[0], 0, len(files[keys[0]]) + 1)
    _expect_bad_sample(store, past_the_end, "a range past the end of a file")
    if path := store.local_path(keys[0]):
        expect(
            os.path.getsize(path) == len(files[keys[0]]), f"local_path gave another file: {path}"
        )
    expect(store.versions(keys[:3]) == store.versions(keys[:3]), "A version changed by itself.")


def _check_listing(store: Store, sizes: dict[str, int]) -> None:
    listed = list(store.list(lambda name: False))
    wrong = sorted(set(listed) ^ set(sizes.items()))
    expect(not wrong, f"The listing differs from the files in {wrong[:3]}.")
    expect(len(listed) == len(sizes), "The listing has a key twice.")
    deepest = max(sizes, key=lambda key: key.count("/")).split("/")
    for ignored in {deepest[0], deepest[-1]}:
        left = {key for key, _ in store.list(ignored.__eq__)}
        due = {key for key in sizes if ignored not in key.split("/")}
        expect(left == due, f"`list` must leave out just the keys with the component {ignored!r}.")


def _check_ranges(store: Store, key: str, data: bytes) -> None:
    size, half = len(data), len(data) // 2
    for offset, length in {(0, size), (0, half), (half, size - half), (half, half // 2), (0, 0)}:
        memory = bytearray(b"x" * (length + 9))
        for into in (None, memoryview(memory)):
            found = store.read(Read(key, offset, length), into)
            expect(
                bytes(found) == data[offset : offset + length],
                f"Reading {length} bytes at {offset} of {key} gave other bytes.",
            )
        expect(memory[length:] == b"x" * 9, "`read` wrote past the range's length in `into`.")


def _expect_bad_sample(store: Store, read: Read, what: str) -> None:
    promise = f"Reading {what} must raise a SampleError that names the key"
    try:
        store.read(read)
    except SampleError as error:
        expect(read.key in str(error), f"{promise}, and not: {error}")
    except Exception as error:
        raise AssertionError(f"{promise}, and not {error!r}.") from error
    else:
        raise AssertionError(f"{promise}.")
