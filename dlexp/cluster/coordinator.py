"""The protocol between the supervisors of one command. Only a node's main thread uses it.

Node 0 leads, and each other node talks only to it. Work goes in numbered turns, one for each
trial. Every message is a JSON object with a `kind`:

| Kind | From | Meaning |
|---|---|---|
| order | node 0 | Opens a turn: which job and repeat to run. |
| value | any | A node's part of a `gather`, or node 0's answer to it. |
| file | node 0 | A piece of a file of the index. One without a name is the last. |
| failed | any | The turn is over. Node 0 passes this on to all. |
| result | node 0 | A finished job's result, between turns. |
| done | node 0 | There are no more orders. |
| pulse, bye | any | The connection is alive; it is about to close. |

Messages of a turn that has failed may still arrive. Their number gives them away.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty
from typing import Any

from dlexp.cluster.transport import Message, NodeConnection
from dlexp.errors import DlexpError, describe, kind_of, of_kind
from dlexp.runtime.secrets import redact

_TICK_S = 0.1
_PIECE = 1 << 24


@dataclass
class Coordinator:
    """One node's end of the protocol. On a single node it has no peers, and sends nothing."""

    check_interrupt: Callable[[], None]
    node: int = 0
    launched: int = 1
    """How many processes the launcher started on this node."""
    peers: Sequence[NodeConnection] = ()
    """For node 0 the other nodes, and for those node 0."""
    spares: Sequence[NodeConnection] = ()
    """Processes that only wait for the results."""
    address: str | None = None
    """Of node 0, if there are several nodes."""
    own_address: str = "127.0.0.1"
    bindings: Sequence[list[int]] = ()
    """The CPUs of each process that the launcher started on this node."""
    _turn: int = field(default=0, init=False)
    _early: dict[NodeConnection, Message] = field(default_factory=dict, init=False)

    def check(self) -> None:
        """Raise if this turn cannot go on."""
        self.check_interrupt()
        for peer in self.peers:
            if failure := peer.failures.get(self._turn):
                raise of_kind(failure["error_kind"], failure["error"])
            if peer.gone:
                raise DlexpError(peer.gone)

    @contextmanager
    def turn(self, order: Message) -> Iterator[None]:
        """Run one trial in this block. A failure on any node then raises on all of them."""
        self._turn = order["turn"] if self.node else self._turn + 1
        try:
            if self.node == 0:
                self.check()  # nobody is given work once a node is gone
                self._send({"kind": "order", **order})
            yield
        except Exception as error:
            text = redact(describe(error))
            text = f"Node {self.node}: {text}" if self.node else text
            self._send({"kind": "failed", "error": text, "error_kind": kind_of(error)})
            raise

    def _send(self, message: Message, data: bytes = b"") -> None:
        for peer in self.peers:
            peer.send(message | {"turn": self._turn}, data)

    def _receive(self, peer: NodeConnection, watch: Callable[[], None]) -> Message:
        while True:
            try:
                message = self._early.pop(peer, None) or peer.inbox.get(timeout=_TICK_S)
            except Empty:
                if peer.inbox.empty():  # a peer's last words come before its goodbye
                    self.check()
                watch()
            else:
                if message["turn"] == self._turn:
                    return message
                if message["turn"] > self._turn:  # ours has failed, and node 0 has moved on
                    self._early[peer] = message
                    self.check()

    def gather(
        self,
        value: Any,
        decide: Callable[[list[Any]], Any] = list,
        watch: Callable[[], None] = lambda: None,
    ) -> Any:
        """Block until every node has called this, and return `decide` of all their values.

        Only node 0 calls `decide`. `watch` is called while waiting, and may raise.
        """
        if self.node:
            self._send({"kind": "value", "value": value})
            return self._receive(self.peers[0], watch)["value"]
        answer = decide([value, *(self._receive(peer, watch)["value"] for peer in self.peers)])
        self._send({"kind": "value", "value": answer})
        return answer

    def share(self, folder: Path) -> None:
        """Copy the files of node 0's folder into the new folders that the others name."""
        if self.node == 0:
            for path in folder.iterdir() if self.peers else ():
                with path.open("rb") as file:
                    while data := file.read(_PIECE):
                        self.check()
                        self._send({"kind": "file", "name": path.name}, data)
            self._send({"kind": "file", "name": None})
            return
        folder.mkdir()
        while name := (message := self._receive(self.peers[0], lambda: None))["name"]:
            with (folder / Path(name).name).open("ab") as file:
                file.write(message["data"])

    def announce(self, message: Message) -> None:
        """Send a message from node 0 to every process, between turns."""
        for peer in (*self.peers, *self.spares):
            peer.send(message)

    def instructions(self) -> Iterator[Message]:
        """Yield node 0's orders and announcements, until it has no more. For the other nodes."""
        (leader,) = self.peers
        while True:
            self.check_interrupt()
            gone = leader.gone
            try:
                message = leader.orders.get(timeout=_TICK_S)
            except Empty:
                if gone:
                    raise DlexpError(gone) from None
            else:
                if message["kind"] == "done":
                    return
                yield message
