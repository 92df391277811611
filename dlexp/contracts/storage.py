"""What a storage promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from dlexp.contracts.base import (
    STALL_TIMEOUT_S,
    Allocate,
    Bytes,
    Part,
    Read,
)
from dlexp.errors import UsageError
from dlexp.tally import Tally


class CacheBytes(NamedTuple):
    """What one server of a caching store has served so far, by where it got it."""

    cached: int
    fetched: int


class Store(ABC):
    """One folder of a storage. Keys are relative to it and use `/`.

    Picklable and thread-safe. It connects on first use, in each process.
    """

    always_cached: ClassVar[bool] = False
    """Whether it is a cache that fails on a miss, so that every byte read is a hit."""

    @abstractmethod
    def where(self, key: str = "") -> str:
        """The folder or key as the user would write it, for messages."""

    @abstractmethod
    def list(self, ignore: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        """Every key with its size, in any order, less those with a path component to `ignore`."""

    @abstractmethod
    def read(self, read: Read, into: memoryview | None = None, tally: Tally | None = None) -> Bytes:
        """All the bytes of the range, or an error: `SampleError` if just this key is at fault.

        A `WholeFile` that has grown should be such an error too.
        A remote store counts its `requests` and `retries` in `tally`, and names the `server`.
        """

    def read_whole(self, key: str, memory: Allocate, tally: Tally) -> Bytes:
        """Like `read`, for a key that was never listed."""
        raise UsageError(f"The storage of {self.where()} reads only what it has listed.")

    def list_some(
        self, ignore: Callable[[str], bool], may_enter: Callable[[str], bool]
    ) -> Iterator[tuple[str, int]]:
        """Like `list`, but free to pass over each folder whose key `may_enter` refuses."""
        return self.list(ignore)

    def folders(self) -> Sequence[str] | None:
        """The names of its own subfolders, empty ones too. None if only a whole listing tells."""
        return None

    def elsewhere(self, path: str) -> "Store | None":
        """Another folder of the same storage. Only the store that `Dataset.index` gets has one."""
        return None

    def file_size(self) -> int | None:
        """Its size, if the path names one file and no folder. That file's key is ""."""
        return None

    def versions(self, keys: Sequence[str]) -> dict[str, str]:
        """For each key, a text that changes when its content does: from its size, time or ETag.

        Keys that are gone, or of which the store cannot tell, are left out.
        """
        return {}

    def write(self, key: str, data: bytes) -> None:
        """Store a whole key, or nothing."""
        raise UsageError(f"{self.where()} is read-only.")

    def local_path(self, key: str) -> str | None:
        """The file through which this machine's page cache holds the key, if there is one."""
        return None

    def link(self, key: str) -> str | None:
        """A path or URL at which another library can read the key with no login."""
        return self.local_path(key)

    @property
    def details(self) -> dict[str, str]:
        """What actually runs, for the result."""
        return {}

    def preload(self) -> None:  # noqa: B027
        """Do the imports, but start nothing: workers may yet be forked."""

    def connect(self) -> None:  # noqa: B027
        """Make this process's client now, and not in the first read."""

    def prepare(self, progress: Callable[[int], None]) -> bool:
        """Load the folder into the store's own cache, if reads need that. Return whether it did."""
        return False

    def cache_counters(self) -> dict[str, CacheBytes]:
        """By server, if the store has a cache of its own that counts."""
        return {}


class Storage(Part):
    address_keys: ClassVar[tuple[str, ...]] = ("endpoint",)

    root: str | None = None
    delay_ms: Annotated[float, Field(ge=0)] = 0

    def addresses(self) -> list[str]:
        """The keys that are set and say where a server is."""
        return [key for key in self.address_keys if getattr(self, key, None)]

    def listing_options(self) -> str:
        """Jobs that agree on these, and on the folder, share one listing."""
        return self.model_dump_json(exclude={"delay_ms", "client", "retries", "timeout_s"})

    @abstractmethod
    def open(self, path: str, stall_timeout_s: float = STALL_TIMEOUT_S) -> Store:
        """The folder that `dataset.path` names. No I/O; a path of the wrong kind is refused."""


class Served(Storage):
    """A storage that can be tried on a server which dlexp starts on this machine."""

    local_servers: ClassVar[tuple[str, ...]]
    """Names from `demo.servers`. The first that is installed runs."""

    local: bool = False

    def check(self) -> None:
        if self.local and (given := self.addresses()):
            raise UsageError(
                f"storage.local=true starts a server, and storage.{given[0]} names one. "
                "Leave one of them out."
            )
