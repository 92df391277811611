"""Share client objects between threads and processes, and adjust their connection pools."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")
CONNECTIONS = 1024
"""The size of one client's connection pool.

It is large because a request that queued for a connection would look like a slow server.
"""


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
    def borrow(self) -> Iterator[T]:
        """Lend an idle or new object. It returns to the pool unless the block raises."""
        try:
            item = self._idle.pop()
        except IndexError:
            item = None
        item = self._make() if item is None else item
        yield item
        self._idle.append(item)


def disable_retries(session: Any) -> Any:
    """Stop an aiohttp session from repeating a request after a reset, which nobody would count."""
    session._retry_connection = False
    return session


def raise_connection_limit(session: Any) -> Any:
    """Raise an existing aiohttp session's limit of 100 connections to `CONNECTIONS`."""
    session.connector._limit = CONNECTIONS
    return session
