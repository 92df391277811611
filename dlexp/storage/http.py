"""A small HTTP client with keep-alive connections, for the APIs that have no usable library."""

import json
import select
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any

from dlexp.runtime import heartbeat
from dlexp.storage.clients import ObjectPool
from dlexp.storage.faults import Fault, NoReply, Transient, Unreachable, from_network, from_status
from dlexp.storage.paths import Address
from dlexp.storage.replies import LONG_BODY, piece_size
from dlexp.storage.retries import RetryPolicy


class Http:
    """An HTTP client that the threads of one process share. Every failure raises a `Fault`.

    The client does not retry.

    Args:
        patience: Supplies the timeouts for connecting and for a silent server.
        verify: Whether to verify TLS certificates, or the path of a CA bundle.

    Example:
        info = Http(patience).json(Address.parse("master:19999"), "/api/v1/master/info")
    """

    def __init__(self, patience: RetryPolicy, verify: bool | str = True) -> None:
        self._patience = patience
        self._verify = verify
        self._tls: ssl.SSLContext | None = None
        self._pools: dict[Address, ObjectPool[HTTPConnection]] = {}

    def _new(self, server: Address) -> HTTPConnection:
        timeout = self._patience.connect_s
        if server.scheme == "http":
            return HTTPConnection(server.host, server.port or 80, timeout)
        if self._tls is None:
            bundle = self._verify if isinstance(self._verify, str) else None
            tls = ssl.create_default_context(cafile=bundle)
            if not self._verify:
                tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            self._tls = tls
        return HTTPSConnection(server.host, server.port or 443, timeout=timeout, context=self._tls)

    def _open(self, connection: HTTPConnection) -> None:
        """Connect, unless the connection is still open from an earlier request."""
        if connection.sock is not None:
            poll = select.poll()
            poll.register(connection.sock, select.POLLIN)
            if not poll.poll(0):
                return
            connection.close()  # the server closed it while it was idle
        try:
            connection.connect()
        except TimeoutError:
            raise Unreachable("connecting timed out") from None
        assert connection.sock is not None
        connection.sock.settimeout(self._patience.timeout_s)

    @contextmanager
    def request(
        self,
        server: Address,
        target: str,
        headers: Mapping[str, str] | None = None,
        method: str = "GET",
        body: bytes | None = None,
    ) -> Iterator[HTTPResponse]:
        """Send a request, and yield the reply whatever its status.

        The connection is reused only if the caller reads the whole body.

        Args:
            server: The server's address, whose path is put before `target`.
            target: The request's path and query, already quoted.
            headers: Extra request headers.
            method: The HTTP method.
            body: The request's body, if any.
        """
        if server not in self._pools:
            self._pools.setdefault(server, ObjectPool(partial(self._new, server)))
        with self._pools[server].borrow() as connection:
            reply = None
            try:
                self._open(connection)
                try:
                    connection.request(method, server.path + target, body, headers or {})
                    reply = connection.getresponse()
                except ConnectionError:
                    raise NoReply("it closed the connection without a reply") from None
                yield reply
            except (OSError, HTTPException) as error:
                raise from_network(error) from None
            finally:
                if reply is None or not reply.isclosed() or reply.length:
                    connection.close()
                if reply is not None:
                    reply.close()

    def json(
        self,
        server: Address,
        target: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """Send a GET, or a POST of `body` as JSON, and return the parsed JSON reply."""
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        with self.request(server, target, headers, method, data) as reply:
            text = reply.read()
        if reply.status != 200:
            raise from_status(reply.status, message=text[:200].decode(errors="replace").strip())
        try:
            return json.loads(text)
        except ValueError:
            if text[:1] in (b"", b"[", b"{"):
                raise Transient("its JSON broke off") from None
            raise Fault("its reply is not JSON. Check the address and the port") from None


def fill(reply: HTTPResponse, view: memoryview) -> memoryview:
    """Read the body into `view` until that is full or the body ends. Return the filled part."""
    done, piece = 0, piece_size(len(view))
    while done < len(view) and (count := reply.readinto(view[done : done + piece])):
        done += count
        if count == piece:
            heartbeat.beat()
    if done < len(view) and reply.length:
        raise Transient(f"the reply broke off after {done} bytes")
    return view[:done]


def read_all(reply: HTTPResponse) -> bytes | memoryview:
    """Return the whole body. A long body is read in pieces, with a heartbeat after each."""
    if reply.length is None or reply.length <= LONG_BODY:
        return reply.read()
    return fill(reply, memoryview(bytearray(reply.length)))
