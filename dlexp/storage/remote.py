"""The base classes of the storages behind a network. They retry reads and check their lengths.

The client libraries' own retries are turned off. They differ between libraries, some miss a
truncated body, and none can be counted.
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
"""The size of one client's connection pool.

It is large because a request that queued for a connection would look like a slow server.
"""
# Forked workers would share the state of a seeded generator, and so retry at the same moments.
_JITTER = random.SystemRandom()


@dataclass(frozen=True)
class RetryPolicy:
    """The limits on one request: how often it is retried, and how long it may wait."""
    retries: int
    timeout_s: float
    """The longest time that the server may send nothing during one attempt."""
    stall_timeout_s: float

    @property
    def connect_s(self) -> float:
        """The timeout for opening a connection."""
        return min(self.timeout_s, _CONNECT_S)


class Remote(Storage):
    """The base class for the config keys of a storage behind a network.

    A subclass adds its own keys, and returns a `RemoteStore` from `open`.

    Example:
        class Blobs(Remote):
            def open(self, path, stall_timeout_s=60):
                return BlobFolder(path, self.endpoint, self.patience(stall_timeout_s))
    """
    client_keys: ClassVar[tuple[str, ...]] = ("delay_ms", "client", "retries", "timeout_s")

    endpoint: Url | None = None
    retries: Annotated[int, Field(ge=0, le=100)] = 8
    timeout_s: Annotated[float, Field(gt=0, le=1e6)] = 30

    def patience(self, stall_timeout_s: float) -> RetryPolicy:
        """Return the retry policy to pass to a `RemoteStore`.

        Args:
            stall_timeout_s: The value that `open` was given. It also caps `timeout_s`.
        """
        return RetryPolicy(self.retries, min(self.timeout_s, stall_timeout_s), stall_timeout_s)


class RemoteStore(Store):
    """The base class of a store behind a network.

    A subclass implements `get` and `own_size`, which each make one request, and `list`. This class
    adds the retries, checks each reply's length, and turns a `Fault` into an error for the user.

    Args:
        url: The folder as the user would write it. It appears in messages, so it holds no secret.
        server: The server's URL for messages and latency figures, or "" if there is no single one.
        patience: The retry policy, from `Remote.patience`.
    """
    def __init__(self, url: str, server: str, patience: RetryPolicy) -> None:
        self.url = url
        self.server = server
        self.patience = patience

    def where(self, key: str = "") -> str:
        return f"{self.url.removesuffix('/')}/{key}" if key else self.url

    @abstractmethod
    def get(self, read: Read, into: memoryview | None, tally: Tally) -> Bytes:
        """Make one request, and return its bytes.

        Raise a `Fault` if it fails. Do not retry, because `read` does that and counts the attempts.

        Args:
            read: The key and a range that is not empty. A length of `UNKNOWN_LENGTH` asks for the
                whole file.
            into: A buffer that may be filled and returned to save a copy, or None.
            tally: Set its `version` if the reply tells the file's version.
        """

    def read(self, read: Read, into: memoryview | None = None, tally: Tally | None = None) -> Bytes:
        counted = tally or Tally()
        counted.server = self.server

        # A whole file is requested without a range, so that a file that has grown is noticed.
        whole = type(read) is WholeFile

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
        """Read a file that was not listed. The client checks it against the reply's length."""
        return self.read(Read(key, 0, UNKNOWN_LENGTH), None, tally)

    def file_size(self) -> int | None:
        def request() -> int | None:
            try:
                return self.own_size()
            except (Missing, NoBucket):
                return None
            except Denied:  # permission for `data/*` does not cover the key `data`
                with suppress(DlexpError):
                    if next(self.list(lambda name: False), None):
                        return None
                raise

        return self.ask(f"look for {self.url}", request)

    @abstractmethod
    def own_size(self) -> int | None:
        """Make one request, and return the size of the file that the store's own path names.

        If the path is a folder, return None or raise `Missing`. Raise another `Fault` if the
        request fails. `file_size` calls this with retries.
        """

    def diagnose(self, read: Read, fault: Fault) -> Fault:
        """Return a more specific fault for a read whose retries are spent, or else `fault`."""
        return fault

    def ask(self, what: str, request: Callable[[], T], server: str | None = None) -> T:
        """Call `request` with this store's retry policy. See `retries.call_with_retries`."""
        return ask(self.patience, what, server or self.server, request)


def _retry(
    patience: RetryPolicy, request: Callable[[], T], tally: Tally, reconnects: int | None = None
) -> T:
    """Call `request` until it succeeds, with exponential backoff, or raise its last fault.

    Only a `Transient` fault is retried. Retrying also ends once the failed attempts and the pauses
    add up to `stall_timeout_s`.

    Args:
        patience: The retry policy.
        request: Makes one attempt.
        tally: Counts the requests and the retries.
        reconnects: If given, a failure to connect is retried only within this many attempts.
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
            # An attempt outlasts `timeout_s` only if bytes kept arriving, or if this process was
            # suspended. Neither is a stall.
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
    """Make a request that is not a read, such as a listing, and raise `DlexpError` if it fails.

    A failure to connect is retried only twice, because outside the measured loop it usually means a
    wrong address.

    Args:
        patience: The retry policy.
        what: The action, which completes the message "Cannot ...", as in "list s3://bucket".
        server: The server's URL for the message, or "".
        request: Makes one attempt, and raises a `Fault` if that fails.
    """
    try:
        answer = _retry(patience, request, Tally(), reconnects=2)
    except Fault as fault:
        kind = UsageError if isinstance(fault, NoBucket) else DlexpError
        raise _error(kind, what, server, fault) from None
    heartbeat.beat()
    return answer


def _error(kind: type[DlexpError], what: str, server: str, fault: Fault) -> DlexpError:
    """Return the user's error for a final fault. A silent server always gives a `StallError`."""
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
    """Stop an aiohttp session from repeating a request after a reset, which nobody would count."""
    session._retry_connection = False
    return session


def widened(session: Any) -> Any:
    """Raise an existing aiohttp session's limit of 100 connections to `CONNECTIONS`."""
    session.connector._limit = CONNECTIONS
    return session


def joined(folder: str, key: str) -> str:
    """Return a key's full name under `folder`, a prefix that is empty or ends in a slash.

    The empty key stands for the folder's own path.
    """
    return folder + key if key else folder.removesuffix("/")


def bounds(read: Read) -> dict[str, int]:
    """Return the read's range as the `start` and `end` arguments of fsspec's `cat_file`."""
    return (
        {}
        if read.length == UNKNOWN_LENGTH
        else {"start": read.offset, "end": read.offset + read.length}
    )


def range_header(read: Read) -> dict[str, str]:
    """Return the read's HTTP Range header, or no header if it asks for the whole file."""
    last = read.offset + read.length - 1
    return {} if read.length == UNKNOWN_LENGTH else {"Range": f"bytes={read.offset}-{last}"}


def wanted(key: str, ignore: Callable[[str], bool]) -> bool:
    """Return whether a listed key is a file that is not ignored. `dir/` only marks a folder."""
    return bool(key) and not key.endswith("/") and not any(map(ignore, key.split("/")))


class PerProcess(Generic[T]):
    """Holds a value, such as a client, that each process creates for itself on first use.

    Pickling keeps only `make`, the function that creates the value.

    Example:
        client = PerProcess(partial(Http, patience))
        client().json(server, "/info")
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # The values are keyed by process id. A forked child holds on to its parent's value, because
        # garbage-collecting it could close the parent's connections.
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
    """A pool of objects that are not thread-safe, such as connections. `make` creates one more.

    Unlike thread-local objects, these outlive the threads of an epoch.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._idle: deque[T] = deque()

    @contextmanager
    def one(self) -> Iterator[T]:
        """Lend an idle or new object. It returns to the pool unless the block raises."""
        try:
            thing = self._idle.pop()
        except IndexError:
            thing = None
        thing = self._make() if thing is None else thing
        yield thing
        self._idle.append(thing)
