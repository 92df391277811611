"""What every store behind a network shares: retries, checked lengths and clients per process.

Clients' own retries are off. They differ, some miss a broken body, and none can be counted.
"""

import os
import random
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import Field

from dlexp.contracts import UNKNOWN_LENGTH, Allocate, Bytes, Read, Storage, Store, WholeFile
from dlexp.errors import DlexpError, SampleError, StallError, UsageError
from dlexp.runtime import heartbeat
from dlexp.storage.faults import (
    Denied,
    Fault,
    Missing,
    NoBucket,
    Short,
    Silent,
    Transient,
    Unreachable,
)
from dlexp.storage.paths import Url
from dlexp.tally import Tally

T = TypeVar("T")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.025, 2.0
_CONNECT_S = 5.0
_LATE_S = 1.0  # how long after its timeout a client may take to report it
CONNECTIONS = 1024
"""Of one client. Requests that queue for one would seem to be slow at the server."""
_JITTER = random.SystemRandom()  # forked workers would share a seeded one, and retry in step


@dataclass(frozen=True)
class RetryPolicy:
    retries: int
    timeout_s: float
    """The longest silence within one request."""
    stall_timeout_s: float

    @property
    def connect_s(self) -> float:
        return min(self.timeout_s, _CONNECT_S)


class Remote(Storage):
    client_keys: ClassVar[tuple[str, ...]] = ("delay_ms", "client", "retries", "timeout_s")

    endpoint: Url | None = None
    retries: Annotated[int, Field(ge=0, le=100)] = 8
    timeout_s: Annotated[float, Field(gt=0, le=1e6)] = 30

    def patience(self, stall_timeout_s: float) -> RetryPolicy:
        return RetryPolicy(self.retries, min(self.timeout_s, stall_timeout_s), stall_timeout_s)


class RemoteStore(Store):
    def __init__(self, url: str, server: str, patience: RetryPolicy) -> None:
        self.url = url
        self.server = server
        self.patience = patience

    def where(self, key: str = "") -> str:
        return f"{self.url.removesuffix('/')}/{key}" if key else self.url

    @abstractmethod
    def get(self, read: Read, into: memoryview | None, tally: Tally) -> Bytes:
        """Make one request, for a range that is not empty or for all of the key.

        Raise a `Fault` if it fails, and do not retry: `read` does that, and counts it. Set
        `tally.version` if the reply tells the file's version.
        """

    def read(self, read: Read, into: memoryview | None = None, tally: Tally | None = None) -> Bytes:
        counted = tally or Tally()
        counted.server = self.server

        whole = type(read) is WholeFile  # asked for with no range, so that growth shows

        def request() -> Bytes:
            if whole:
                data = self.get(Read(read.key, 0, UNKNOWN_LENGTH), None, counted)
            else:
                data = self.get(read, into, counted)
            if len(data) < read.length:
                raise Short(f"it gave {len(data)} of {read.length} bytes: shorter than when listed")
            if len(data) > read.length and whole:
                raise Missing(
                    f"it has {len(data)} bytes, not {read.length}: longer than when listed"
                )
            if len(data) > read.length != UNKNOWN_LENGTH:
                raise Fault(f"it gave {len(data)} bytes for a range of {read.length}")
            return data

        try:
            return _retry(self.patience, request, counted) if read.length or whole else b""
        except Fault as fault:
            cause = self.diagnose(read, fault)
            kind = SampleError if isinstance(cause, Missing | Short) else DlexpError
            raise _error(kind, f"read {self.where(read.key)}", counted.server, cause) from None

    def read_whole(self, key: str, memory: Allocate, tally: Tally) -> Bytes:
        """The client checks the body against the length in the reply."""
        return self.read(Read(key, 0, UNKNOWN_LENGTH), None, tally)

    def file_size(self) -> int | None:
        def request() -> int | None:
            try:
                return self.own_size()
            except (Missing, NoBucket):
                return None
            except Denied:  # a grant on `data/*` does not cover the name `data`
                with suppress(DlexpError):
                    if next(self.list(lambda name: False), None):
                        return None
                raise

        return self.ask(f"look for {self.url}", request)

    @abstractmethod
    def own_size(self) -> int | None:
        """One request for `file_size`. It fails with a `Fault`."""

    def diagnose(self, read: Read, fault: Fault) -> Fault:
        """A more telling cause for a read that has failed for good, if there is one."""
        return fault

    def ask(self, what: str, request: Callable[[], T], server: str | None = None) -> T:
        return ask(self.patience, what, server or self.server, request)


def _retry(
    patience: RetryPolicy, request: Callable[[], T], tally: Tally, reconnects: int | None = None
) -> T:
    """Return the request's value, or raise its last fault.

    `reconnects` limits the retries that get no connection. Retrying also ends once the failed
    attempts and their pauses add up to `stall_timeout_s`.
    """
    attempts, stalled_s = 0, 0.0
    while True:
        attempts += 1
        tally.requests += 1
        start = time.monotonic()
        try:
            return request()
        except Transient as fault:
            fault.attempts = attempts
            took_s = time.monotonic() - start
            # An attempt outlasts the longest silence only if bytes kept coming, or if this process
            # was suspended. Neither is a stall.
            is_stall = took_s <= patience.timeout_s + _LATE_S
            stalled_s = stalled_s + took_s if is_stall else 0
            if (
                attempts > patience.retries
                or (isinstance(fault, Unreachable) and attempts > (reconnects or attempts))
                or stalled_s >= patience.stall_timeout_s
            ):
                raise
        tally.retries += 1
        pause = min(_FIRST_PAUSE_S * 2 ** (attempts - 1), _LONGEST_PAUSE_S)
        pause *= _JITTER.uniform(0.5, 1)
        time.sleep(pause)
        stalled_s += pause


def ask(patience: RetryPolicy, what: str, server: str, request: Callable[[], T]) -> T:
    """A request outside the timed loop. There, no connection mostly means a wrong address."""
    try:
        answer = _retry(patience, request, Tally(), reconnects=2)
    except Fault as fault:
        kind = UsageError if isinstance(fault, NoBucket) else DlexpError
        raise _error(kind, what, server, fault) from None
    heartbeat.beat()
    return answer


def _error(kind: type[DlexpError], what: str, server: str, fault: Fault) -> DlexpError:
    place = f" at {server}" if server else ""
    tries = f", in {fault.attempts} attempts" if fault.attempts > 1 else ""
    text = f"Cannot {what}{place}{tries}: {fault}."
    if isinstance(fault, Silent):
        return StallError(
            f"{text} If it is only slow, raise stall_timeout_s and storage.timeout_s."
        )
    if isinstance(fault, Unreachable):
        return kind(f"{text} Check the address, and that the server is up.")
    return kind(text)


def single_attempt(session: Any) -> Any:
    """Stop an aiohttp session from repeating, uncounted, a request whose connection was reset."""
    session._retry_connection = False
    return session


def widened(session: Any) -> Any:
    """Lift an aiohttp session's limit of 100 requests at once, whoever made its connector."""
    session.connector._limit = CONNECTIONS
    return session


def joined(folder: str, key: str) -> str:
    """`folder` is empty or ends in a slash. The empty key is the folder's own path."""
    return folder + key if key else folder.removesuffix("/")


def bounds(read: Read) -> dict[str, int]:
    """A range as fsspec takes it."""
    return (
        {}
        if read.length == UNKNOWN_LENGTH
        else {"start": read.offset, "end": read.offset + read.length}
    )


def range_header(read: Read) -> dict[str, str]:
    last = read.offset + read.length - 1
    return {} if read.length == UNKNOWN_LENGTH else {"Range": f"bytes={read.offset}-{last}"}


def wanted(key: str, ignore: Callable[[str], bool]) -> bool:
    """Whether a key of a flat listing is a file to report. `dir/` only marks a folder."""
    return bool(key) and not key.endswith("/") and not any(map(ignore, key.split("/")))


class PerProcess(Generic[T]):
    """A value that each process makes for itself, on first use. It pickles as its recipe."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # By process id. A forked child keeps its parent's value, since dropping it could close it.
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._values:
                    self._values[pid] = self._make()
        return self._values[pid]

    def __getstate__(self) -> dict[str, Any]:
        return {"_make": self._make, "_values": {}, "_locks": {}}


class ObjectPool(Generic[T]):
    """Things that one thread at a time may use, and that outlive the threads of an epoch."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._idle: deque[T] = deque()

    @contextmanager
    def one(self) -> Iterator[T]:
        """It is used again unless the block fails."""
        try:
            thing = self._idle.pop()
        except IndexError:
            thing = None
        thing = self._make() if thing is None else thing
        yield thing
        self._idle.append(thing)
