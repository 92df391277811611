"""What a storage promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from dlexp.contracts.base import (
    Allocate,
    Bytes,
    Read,
    Scattered,
)
from dlexp.contracts.option import Option
from dlexp.errors import UsageError
from dlexp.index import Array
from dlexp.runtime.patience import STALL_TIMEOUT_S
from dlexp.tally import Tally

Access = Literal["store", "link", "file"]
"""A way to reach data: by `Store.read`, at a `Store.link`, or at a `Store.local_path`."""


class CacheBytes(NamedTuple):
    """What one server of a caching store has served so far, by where the bytes came from."""

    cached: int
    fetched: int


class VersionedEntry(tuple[str, int]):
    """A key and its size, as `Store.list` yields them, from a listing that tells versions too."""

    version: str


def versioned(key: str, size: int, version: str | None) -> tuple[str, int]:
    """Return an entry for `Store.list` that carries the key's version, if there is one.

    dlexp then compares that version with the one that `Store.read` reports in its tally.

    Example:
        yield versioned(item.name, item.size, f"{item.size} {item.etag}")
    """
    if version is None:
        return key, size
    entry = VersionedEntry((key, size))
    entry.version = version
    return entry


ReadMany = Callable[[Sequence[Read], Allocate, Array], list[tuple[memoryview, float]]]
"""Makes several reads. It returns the bytes and seconds of each, up to the first irregular one.
It never raises, and counts the reads as it goes in the array's one number."""
ReadManyVersioned = Callable[
    [Sequence[Read], Allocate, Array], tuple[list[tuple[memoryview, float]], list[str]]
]
"""Returns what a `ReadMany` does, and the version of each of those files."""


class Store(ABC):
    """One folder of a storage. Keys are relative to it and use `/`.

    Picklable and thread-safe. It connects on first use, in each process.
    """

    always_cached: ClassVar[bool] = False
    """Whether the store is a cache that fails on a miss, so that every byte read is a hit."""

    @abstractmethod
    def where(self, key: str = "") -> str:
        """Return the folder or key as the user would write it, for messages."""

    @abstractmethod
    def list(self, ignore: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        """Yield every key with its size, in any order. A folder that does not exist is empty.

        Leave out each key that has a path component for which `ignore` is true.
        """

    @abstractmethod
    def read(self, read: Read, into: memoryview | None = None, tally: Tally | None = None) -> Bytes:
        """Return exactly the bytes of the range. Many threads call this at once.

        `into`, if given, is the caller's memory, at least as long as the range. Reading into it
        and returning that part saves a copy. Raise `SampleError` if just this key is at fault:
        it is missing, too short, or a `WholeFile` that has grown. A remote store counts its
        `requests` and `retries` in `tally`, and names the `server`. A store whose reply tells the
        file's version, spelled as `versions` spells it, sets `tally.version`.
        """

    def many_reader(self) -> "ReadManyVersioned | None":
        """Return a way to read several small files at less cost each, if the store has one."""
        return None

    def read_scattered(self, reads: Scattered, memory: Array) -> Array | None:
        """Fill `memory` with all the ranges in one go, and return the seconds of each.

        Return None if it has no such way, or if any went wrong. Each is then given to `read`.
        """
        return None

    def read_whole(self, key: str, memory: Allocate, tally: Tally) -> Bytes:
        """Return all the bytes of a key that was never listed, in `memory` if that saves a copy."""
        raise UsageError(f"The storage of {self.where()} reads only what it has listed.")

    def list_some(
        self, ignore: Callable[[str], bool], may_enter: Callable[[str], bool]
    ) -> Iterator[tuple[str, int]]:
        """Like `list`, but free to pass over each folder whose key `may_enter` refuses."""
        return self.list(ignore)

    def folders(self) -> Sequence[str] | None:
        """Return the names of the subfolders, even empty ones, or None if only a listing tells."""
        return None

    def open_other(self, path: str) -> "Store | None":
        """Open another folder of the same storage. Only the store that `Dataset.index` gets can."""
        return None

    def file_size(self) -> int | None:
        """Return the file's size if the path names one file, whose key is then empty."""
        return None

    def versions(self, keys: Sequence[str]) -> dict[str, str]:
        """Return a text for each key that changes with its content, such as a time or an ETag.

        Keys that are gone, or of which the store cannot tell, are left out.
        """
        return {}

    def write(self, key: str, data: bytes) -> None:
        """Write a key atomically: either all of it is stored, or nothing."""
        raise UsageError(f"{self.where()} is read-only.")

    def local_path(self, key: str) -> str | None:
        """Return the key's path in this machine's file system, or None if it has none.

        With a path, dlexp measures the page cache there, lets other libraries open the file, and
        expects small reads to be quick.
        """
        return None

    def link(self, key: str) -> str | None:
        """Return a path or URL at which another library can read the key with no login."""
        return self.local_path(key)

    @property
    def details(self) -> dict[str, str]:
        """What actually runs where the config leaves a choice. It is stored in the result."""
        return {}

    def preload(self) -> None:  # noqa: B027
        """Do the imports, but start nothing: workers may yet be forked."""

    def connect(self) -> None:  # noqa: B027
        """Make this process's client now, and not in the first read."""

    def prepare(self, progress: Callable[[int], None]) -> bool:
        """Load the folder into the store's own cache, if reads need that. Return whether it did."""
        return False

    def cache_counters(self) -> dict[str, CacheBytes]:
        """Return each server's cache counters, if the store has a cache that keeps any."""
        return {}


class Storage(Option):
    """The options of a storage. A subclass returns a `Store` from `open`."""

    address_keys: ClassVar[tuple[str, ...]] = ("endpoint",)
    """The keys that say where a server is."""
    client_keys: ClassVar[tuple[str, ...]] = ("delay_ms",)
    """The keys that change how the data is fetched, and not which data it is."""
    offers: ClassVar[tuple[Access, ...]] = ("store",)

    root: str | None = None
    delay_ms: Annotated[float, Field(ge=0)] = 0

    def addresses(self) -> list[str]:
        """Return the keys that are set and say where a server is."""
        return [key for key in self.address_keys if getattr(self, key, None)]

    def listing_options(self) -> str:
        """Return the options that a listing depends on. Jobs that agree on them share one."""
        return self.model_dump_json(exclude=set(self.client_keys))

    @abstractmethod
    def open(self, path: str, stall_timeout_s: float = STALL_TIMEOUT_S) -> Store:
        """Return the folder that `dataset.path` names. Do no I/O, but refuse a malformed path."""


class Served(Storage):
    """A storage that can be tried on a server which dlexp starts on this machine."""

    local_servers: ClassVar[tuple[str, ...]]
    """The names of servers in `demo.servers`. The first one that is installed is started."""

    local: bool = False

    def server_arguments(self, name: str) -> tuple[Hashable, ...]:
        """Return what that local server must be started with, to match this storage's keys."""
        return ()

    def check(self) -> None:
        if self.local and (given := self.addresses()):
            raise UsageError(
                f"storage.local=true starts a server, and storage.{given[0]} names one. "
                "Leave one of them out."
            )
