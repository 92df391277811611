"""Which worker of Alluxio 3xx holds a file, and under which id."""

import hashlib
import struct
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from dlexp.storage.paths import Address


class Worker(NamedTuple):
    address: Address
    identifier: bytes
    version: int = 1

    @classmethod
    def static(cls, address: Address) -> "Worker":
        """Under STATIC membership a worker is known by Java's name UUID of its host."""
        digest = hashlib.md5(address.host.encode(), usedforsecurity=False).digest()
        return cls(address, uuid.UUID(bytes=digest, version=3).bytes)

    def points(self, count: int) -> list[int]:
        return [_hash(self.identifier, self.version, index) for index in range(count)]


def _hash(data: bytes, *numbers: int) -> int:
    import mmh3

    return mmh3.hash(data + struct.pack(f"<{len(numbers)}i", *numbers))


def file_key(uri: str) -> int:
    return _hash(uri.encode(), 1)


def file_id(uri: str) -> str:
    return hashlib.sha256(uri.encode()).hexdigest()


class Ring:
    def __init__(self, workers: Sequence[Worker], points: int) -> None:
        self.workers = workers
        self._owners = {point: worker for worker in workers for point in worker.points(points)}
        self._points = sorted(self._owners)

    def holder(self, uri: str) -> Address:
        """`uri` is the file's whole URI in the under-store."""
        position = bisect_left(self._points, file_key(uri)) % len(self._points)
        return self._owners[self._points[position]].address
