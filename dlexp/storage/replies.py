"""Take a file's version from an HTTP reply, and send heartbeats while a long body arrives.

The version arrives with the bytes, so a replaced file is noticed without a further request.
"""

import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from datetime import datetime
from email.utils import formatdate
from functools import cache
from typing import Any

import numpy as np

from dlexp.contracts import Bytes
from dlexp.runtime import heartbeat
from dlexp.runtime.memory import page_aligned
from dlexp.storage.clients import disable_retries

LONG_BODY = 1 << 18
"""A body of more bytes than this may be read in pieces, with a heartbeat after each."""
_POLL_S = 0.25

_replies: ContextVar[list[Any] | None] = ContextVar("replies", default=None)
"""The reply headers of the successful GETs that the current `observed` call has made."""


def version_in(headers: Any) -> str | None:
    """Return a file's version from reply headers: its size, and its ETag or modification time.

    The format is that of a listing's versions. Return None if the reply has neither header.
    """
    tag = headers.get("etag") or headers.get("last-modified")
    return f"{whole_size(headers)} {tag}" if tag else None


def time_version_in(headers: Any) -> str | None:
    """Return the size and the modification time, for a server whose listings have no ETags."""
    time = headers.get("last-modified")
    if isinstance(time, datetime):  # obstore has parsed the header
        time = formatdate(time.timestamp(), usegmt=True)
    return f"{whole_size(headers)} {time}" if time else None


def gcs_version_in(headers: Any) -> str | None:
    """Return a GCS object's version from reply headers: its size, and its CRC or generation."""
    crc = re.search(r"crc32c=([^,\s]+)", ",".join(headers.getall("x-goog-hash", ())))
    tag = crc[1] if crc else headers.get("x-goog-generation")
    return f"{whole_size(headers)} {tag}" if tag else None


def whole_size(headers: Any) -> str:
    """Return the size of the whole file, even if the reply holds only a range of it."""
    return str(headers.get("content-range", "").partition("/")[2] or headers.get("content-length"))


def piece_size(length: int) -> int:
    """Return how many bytes at a time to read of a body of `length` bytes."""
    return min(max(length // 32, 1 << 16), 1 << 22)


class BodyReader:
    """Reads HTTP bodies, in pieces with heartbeats if they might be mistaken for a stall.

    Reading in pieces costs one more copy. So a body is read at once if, at the speed of the latest
    long body, it would take less than 1% of `stall_timeout_s`. Threads may share a reader.
    """

    def __init__(self, stall_timeout_s: float) -> None:
        self._quick_s = stall_timeout_s / 100
        self._seconds_per_byte = math.inf

    def read(
        self,
        length: int,
        into: memoryview | None,
        at_once: Callable[[], Bytes],
        in_pieces: Callable[[int], Iterable[Any]],
    ) -> Bytes:
        """Return one body.

        Args:
            length: The body's length in bytes.
            into: A buffer that may be used for the result, or None.
            at_once: Reads the whole body.
            in_pieces: Takes a size in bytes, and yields the body in pieces of about that size.
        """
        if length <= LONG_BODY:
            return at_once()
        start = time.monotonic()
        if length * self._seconds_per_byte < self._quick_s:
            data = at_once()
        else:
            data = _gather(in_pieces(piece_size(length)), length, into)
        self._seconds_per_byte = (time.monotonic() - start) / length
        return data


def _gather(pieces: Iterable[Any], length: int, into: memoryview | None) -> Bytes:
    """Join the pieces of a body of `length` bytes, in `into` if that is large enough."""
    view = into if into is not None and len(into) >= length else page_aligned(length).data
    memory, done = np.frombuffer(view, np.uint8), 0
    for piece in pieces:
        # NumPy releases the GIL while it copies.
        memory[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
        done += len(piece)
        heartbeat.beat()
    return view[:done]


def observable(session: Any) -> Any:
    """Patch an existing aiohttp session so that `observed` sees the headers of its replies."""
    session._response_class = _observed_response()
    return session


def observed(
    files: Any, download: Callable[[], Awaitable[bytes]], version: Callable[[Any], str | None]
) -> tuple[bytes, str | None]:
    """Run a download of an asynchronous fsspec file system, and return its bytes and version.

    fsspec's `cat_file` drops the reply's headers, so they are collected from its aiohttp session.
    If the download took several requests whose versions differ, the result matches no listing.

    Args:
        files: The file system, whose session must be `observable`.
        download: Starts the download.
        version: Extracts the version from a reply's headers.
    """
    from fsspec.asyn import sync

    replies: list[Any] = []

    async def collecting() -> bytes:
        _replies.set(replies)  # each call runs as an asyncio task, which has its own context
        return await download()

    data = sync(files.loop, collecting)
    return data, " and ".join(dict.fromkeys(filter(None, map(version, replies)))) or None


@cache
def _observed_response() -> type:
    """Return an aiohttp response class that records its headers for `observed`."""
    import asyncio

    from aiohttp import ClientResponse

    class ObservedResponse(ClientResponse):
        async def start(self, connection: Any) -> ClientResponse:
            await super().start(connection)
            replies = _replies.get()
            if replies is not None and self.method == "GET" and self.status in (200, 206):
                replies.append(self.headers)
                if not self.content.is_eof():
                    asyncio.get_running_loop().call_later(_POLL_S, _poll, self.content, 0)
            return self

    def _poll(body: Any, seen: int) -> None:
        """Send a heartbeat whenever more of the body has arrived, until it is complete.

        The timer refers only to the stream, and so does not keep the downloaded bytes alive.
        """
        if body.is_eof() or body.exception():
            return
        if body.total_bytes != seen:
            heartbeat.beat()
        asyncio.get_running_loop().call_later(_POLL_S, _poll, body, body.total_bytes)

    return ObservedResponse


@cache
def observable_s3_session() -> type:
    """Return a subclass of aiobotocore's session that is `observable` and does not retry."""
    from aiobotocore.httpsession import AIOHTTPSession

    class ObservableSession(AIOHTTPSession):  # type: ignore[misc]
        async def _get_session(self, proxy_url: str | None) -> Any:
            return observable(disable_retries(await super()._get_session(proxy_url)))

    return ObservableSession
