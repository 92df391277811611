"""Reproduce Alluxio 3xx's consistent hashing, to find a file's worker and its id there."""

import hashlib
import struct
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from dlexp.storage.paths import Address


class Worker(NamedTuple):
    """One Alluxio worker: its address, and the identity that places it on the hash ring."""

    address: Address
    identifier: bytes
    version: int = 1

    @classmethod
    def static(cls, address: Address) -> "Worker":
        """Return the worker under STATIC membership, whose id is Java's name UUID of its host."""
        digest = hashlib.md5(address.host.encode(), usedforsecurity=False).digest()
        return cls(address, uuid.UUID(bytes=digest, version=3).bytes)

    def points(self, count: int) -> list[int]:
        """Return the ring positions of the worker's `count` virtual nodes."""
        return [_hash(self.identifier, self.version, index) for index in range(count)]


def _hash(data: bytes, *numbers: int) -> int:
    import mmh3

    return mmh3.hash(data + struct.pack(f"<{len(numbers)}i", *numbers))


def file_key(uri: str) -> int:
    """Return the ring position of the file with this under-store URI."""
    return _hash(uri.encode(), 1)


def file_id(uri: str) -> str:
    """Return the id by which the page API knows the file with this under-store URI."""
    return hashlib.sha256(uri.encode()).hexdigest()


class Ring:
    """A consistent hash ring of the workers, with `points` virtual nodes for each."""

    def __init__(self, workers: Sequence[Worker], points: int) -> None:
        self.workers = workers
        self._owners = {point: worker for worker in workers for point in worker.points(points)}
        self._points = sorted(self._owners)

    def holder(self, uri: str) -> Address:
        """Return the address of the worker that caches the file with this full under-store URI."""
        position = bisect_left(self._points, file_key(uri)) % len(self._points)
        return self._owners[self._points[position]].address
