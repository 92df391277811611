"""A TCP connection between two supervisors. It carries JSON and raw bytes, never pickles."""

import json
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from dlexp.runtime.clock import AwakeClock

T = TypeVar("T")
Message = dict[str, Any]
_HEADER = struct.Struct("!6sQQ")
_MAGIC = b"dlexp1"
_PIECE = 1 << 20
_LINGER_S = 2.0
_TICK_S = 0.2


def _unless_silent(call: Callable[[Any], T], argument: Any, silence_s: float) -> T:
    """Repeat a socket call that times out, for up to `silence_s` not counting suspensions."""
    clock = AwakeClock()
    while True:
        try:
            return call(argument)
        except TimeoutError as error:
            # A timeout with an errno means that the kernel has given up on the connection.
            if error.errno or clock.read(1.5 * _TICK_S) >= silence_s:
                raise


def write(connection: socket.socket, message: Message, silence_s: float, data: bytes = b"") -> None:
    """Send a message and `data`. Raise `TimeoutError` if nothing is accepted for `silence_s`."""
    connection.settimeout(_TICK_S)
    text = json.dumps(message).encode()
    rest = memoryview(_HEADER.pack(_MAGIC, len(text), len(data)) + text + data)
    while rest:
        rest = rest[_unless_silent(connection.send, rest[:_PIECE], silence_s) :]


def read(connection: socket.socket, silence_s: float) -> Message:
    """Return the next message, with its raw bytes under the key "data".

    Raise `TimeoutError` if nothing arrives for `silence_s`.
    """
    connection.settimeout(_TICK_S)

    def exactly(size: int) -> bytearray:
        got = bytearray()
        while len(got) < size:
            piece = _unless_silent(connection.recv, min(size - len(got), _PIECE), silence_s)
            if not piece:
                raise ConnectionError("its connection closed")
            got += piece
        return got

    magic, text, data = _HEADER.unpack(exactly(_HEADER.size))
    with suppress(ValueError):
        if magic == _MAGIC and isinstance(message := json.loads(exactly(text)), dict):
            return message | {"data": exactly(data)}
    raise ConnectionError("what answers there is not dlexp")


class NodeConnection:
    """The connection to another node's supervisor.

    One listener thread reads the socket. It sorts messages into `inbox`, `orders` and `failures`,
    and sets `gone`. A second thread sends a keep-alive at least once a second, so that silence
    means a broken link. Any thread may call `send`.
    """

    def __init__(self, connection: socket.socket, name: str, timeout_s: float) -> None:
        self.name = name
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self.orders: SimpleQueue[Message] = SimpleQueue()
        """The messages that open a turn, or that come between turns."""
        self.failures: dict[int, Message] = {}
        """The `failed` messages by turn. They bypass the queues, to be seen while ranks run."""
        self.gone: str | None = None
        """Once the connection has ended, a sentence that says why."""
        self._connection = connection
        self._timeout_s = timeout_s
        self._sending = threading.Lock()
        self._closed = threading.Event()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._pulse, daemon=True).start()

    def send(self, message: Message, data: bytes = b"") -> None:
        """Send a message. A failure is not raised here, but makes the listener set `gone`."""
        with self._sending:
            try:
                write(self._connection, message, self._timeout_s, data)
            except OSError:
                self._shut(socket.SHUT_WR)  # half a message may have been sent

    def _listen(self) -> None:
        try:
            while (message := read(self._connection, self._timeout_s))["kind"] != "bye":
                if message["kind"] == "failed":
                    self.failures[message["turn"]] = message
                elif message["kind"] in ("value", "file"):
                    self.inbox.put(message)
                elif message["kind"] != "pulse":
                    self.orders.put(message)
            self.gone = f"{self.name} left: {message['reason']}"
        except TimeoutError:
            self.gone = (
                f"{self.name} has been silent for {self._timeout_s:g} s: its machine or the link "
                "is down. If it is only slow, raise stall_timeout_s."
            )
        except OSError as error:
            self.gone = f"{self.name} was lost: {error.strerror or error}. Was it killed?"
        self._shut(socket.SHUT_RDWR)

    def _pulse(self) -> None:
        while not self._closed.wait(min(1, self._timeout_s / 5)) and not self.gone:
            self.send({"kind": "pulse"})

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            self._connection.shutdown(how)

    def say_goodbye(self, reason: str) -> None:
        self._closed.set()
        self.send({"kind": "bye", "reason": reason})

    def close(self) -> None:
        # Closing with unread keep-alives would reset the connection, and discard what was sent.
        self._listener.join(_LINGER_S)
        self._shut(socket.SHUT_RDWR)
        self._connection.close()
