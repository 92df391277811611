"""Connect the nodes of a run, and check that all were given the same work."""

import itertools
import os
import platform
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from dlexp.cluster import transport
from dlexp.cluster.agent import through_agent
from dlexp.cluster.coordinator import Coordinator
from dlexp.cluster.launch import Launch
from dlexp.errors import DlexpError, UsageError, describe, kind_of, of_kind
from dlexp.processes.supervisor import Supervisor
from dlexp.runtime.clock import AwakeClock
from dlexp.runtime.secrets import redact

_TICK_S = 0.2
_HELLO_S = 5
_LEAST_JOIN_S = 20  # the other nodes need time to start, however short stall_timeout_s is
_commands = itertools.count()


@contextmanager
def joined(
    launch: Launch, work: dict[str, Any], timeout_s: float, check: Callable[[], None]
) -> Iterator[Coordinator]:
    """Connect to the other nodes, yield this node's `Coordinator`, and disconnect afterwards.

    Each process sends node 0 a hello with its rank and `work`. Once all have, node 0 answers each
    with its node number, or with an error if their `work` differs.

    Args:
        launch: This process's place in the launch.
        work: A JSON description of the command without secrets, which must be equal on all nodes.
        timeout_s: How long a node may take to join (at least 20 s), or stay silent afterwards.
        check: Is called while waiting, and raises if the user has interrupted.
    """
    if launch.world == 1:
        yield Coordinator(check)
        return
    hello = {"rank": launch.rank, "spare": launch.spare, "host": platform.node()}
    hello["cpus"] = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    hello["work"] = {"WORLD_SIZE": launch.world, **work}
    with ExitStack() as sockets:
        rendezvous = _Rendezvous(launch, hello, timeout_s, check, sockets)
        coordinator = rendezvous.follow() if launch.rank else rendezvous.lead()
        reason = "it has finished."
        try:
            yield coordinator
        except BaseException as error:
            reason = str(error) if isinstance(error, KeyboardInterrupt) else describe(error)
            raise
        else:
            if launch.rank == 0:
                coordinator.announce({"kind": "done"})
        finally:
            for peer in (*coordinator.peers, *coordinator.spares):
                peer.say_goodbye(redact(reason))
            for peer in (*coordinator.peers, *coordinator.spares):
                peer.close()


def interface_of(address: str) -> str | None:
    """Return the name of the network interface that has this IP address, or None.

    Gloo must be told it, because it would use the host's name, which often resolves to loopback.
    """
    plain = address.removeprefix("::ffff:").partition("%")[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == plain for entry in entries):
            return name
    return None


def difference(ours: Any, theirs: Any, key: str = "") -> tuple[str, Any, Any] | None:
    """Return the first dotted key at which two nested dicts differ and both values, or None."""
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return None if ours == theirs else (key, ours, theirs)
    for name in ours | theirs:
        if found := difference(ours.get(name), theirs.get(name), f"{key}.{name}".lstrip(".")):
            return found
    return None


class _Rendezvous:
    """One process's side of the handshake. Node 0 calls `lead`, and the others `follow`."""

    def __init__(
        self,
        launch: Launch,
        hello: transport.Message,
        timeout_s: float,
        check: Callable[[], None],
        sockets: ExitStack,
    ) -> None:
        self._launch = launch
        self._hello = hello
        self._timeout_s = timeout_s
        self._patience = max(timeout_s, _LEAST_JOIN_S)
        self._clock = AwakeClock()
        self._check = check
        self._sockets = sockets
        self._address = "127.0.0.1" if launch.one_machine else launch.address

    def _has_time(self, longest_step_s: float = 1.5 * _TICK_S) -> bool:
        """Return whether time is left for the others to join. Call it after each short wait."""
        return self._clock.read(longest_step_s) < self._patience

    def _port(self, ours: int | None) -> int:
        """Return the port on which node 0 listens. Node 0 passes it as `ours`, and others None.

        It is normally MASTER_PORT. Under torchrun the agent's store holds that port, so node 0
        picks a free one and publishes it in that store.
        """
        if not self._launch.agent_has_port:
            return self._launch.port
        key = f"dlexp/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_commands)}"
        supervisor = Supervisor(lambda *progress: None, self._check)
        return int(supervisor.call(through_agent, key, ours, self._patience))

    def _listen(self) -> socket.socket:
        port = 0 if self._launch.agent_has_port else self._launch.port
        host = self._address if self._address.startswith("127.") else ""
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        try:
            return socket.create_server(
                (host, port), family=family, backlog=4096, dualstack_ipv6=both
            )
        except OSError as error:
            raise UsageError(
                f"Node 0 cannot listen on MASTER_PORT={port}: {error.strerror}. Choose another "
                "port, and check that only one node has RANK=0."
            ) from None

    def _accept_all(self) -> list[tuple[transport.Message, socket.socket]]:
        """Return the other processes' hellos and sockets by rank, once all joined or time is up."""
        found: list[tuple[transport.Message, socket.socket]] = []
        with self._listen() as listener:
            self._port(listener.getsockname()[1])
            listener.settimeout(_TICK_S)
            while len(found) < self._launch.world - 1 and self._has_time():
                self._check()
                with suppress(OSError):  # no connection yet, or one from a health check or the like
                    connection = self._sockets.enter_context(listener.accept()[0])
                    found.append((transport.read(connection, _HELLO_S), connection))
        return sorted(found, key=lambda pair: pair[0]["rank"])

    def _objection(self, hellos: list[transport.Message]) -> DlexpError | None:
        """Return the reason why these processes cannot run together, or None if they can."""
        for hello in hellos:
            if found := difference(self._hello["work"], hello["work"]):
                return UsageError(
                    "All nodes need the same command and config, but {} is {!r} with RANK=0 and "
                    "{!r} with RANK={rank} (on {host}).".format(*found, **hello)
                )
        ranks = [hello["rank"] for hello in hellos]
        if twice := [a for a, b in itertools.pairwise(ranks) if a == b]:
            return UsageError(f"Two nodes have RANK={twice[0]}. Give each its own.")
        if absent := sorted(set(range(1, self._launch.world)) - set(ranks)):
            return DlexpError(
                f"RANK={','.join(map(str, absent[:10]))} of WORLD_SIZE={self._launch.world} did "
                f"not join within {self._patience:g} s. If it is only slow, raise stall_timeout_s."
            )
        for before, hello in itertools.pairwise([self._hello, *hellos]):
            if hello["spare"] and hello["host"] != before["host"]:
                return UsageError(
                    f"RANK={hello['rank']} is on {hello['host']}, and its node's first process on "
                    f"{before['host']}. Number them node by node: srun --distribution=block."
                )
        return None

    def lead(self) -> Coordinator:
        """On node 0, wait for all processes, number their nodes, and welcome or refuse them."""
        found = self._accept_all()
        if error := self._objection([hello for hello, _ in found]):
            for _, connection in found:
                with suppress(OSError):
                    refusal = {"error": str(error), "error_kind": kind_of(error)}
                    transport.write(connection, refusal, _HELLO_S)
            raise error
        nodes = list(itertools.accumulate((not hello["spare"] for hello, _ in found), initial=0))
        bindings: defaultdict[int, list[list[int]]] = defaultdict(list)
        for node, hello in zip(nodes, [self._hello, *(hello for hello, _ in found)], strict=True):
            bindings[node].append(hello["cpus"])
        peers: list[transport.NodeConnection] = []
        spares: list[transport.NodeConnection] = []
        own = "127.0.0.1"
        for node, (hello, connection) in zip(nodes[1:], found, strict=True):
            with suppress(OSError):  # the NodeConnection below will report the loss
                welcome = {"node": node, "launched": nodes.count(node), "host": platform.node()}
                transport.write(connection, welcome | {"bindings": bindings[node]}, _HELLO_S)
            peer = transport.NodeConnection(
                connection, f"Node {node} ({hello['host']})", self._timeout_s
            )
            (spares if hello["spare"] else peers).append(peer)
            own = own if hello["spare"] else connection.getsockname()[0]
        address = self._address if peers else None
        return Coordinator(self._check, 0, nodes.count(0), peers, spares, address, own, bindings[0])

    def follow(self) -> Coordinator:
        """Connect to node 0, retrying until it listens, and wait for its welcome."""
        place = (self._address, self._port(None))
        while True:
            self._check()
            try:
                connection = self._sockets.enter_context(socket.create_connection(place, _HELLO_S))
                welcome = self._greet(connection)
                break
            except OSError as error:  # node 0 is not listening yet, or not yet in DNS
                if not self._has_time(_HELLO_S):
                    raise DlexpError(
                        f"Node 0 did not answer at {place[0]}:{place[1]} within {self._patience:g} "
                        f"s ({error.strerror or error}). Check MASTER_ADDR and MASTER_PORT, or "
                        "raise stall_timeout_s."
                    ) from None
                time.sleep(_TICK_S)
                self._clock.read(1.5 * _TICK_S)
        if "error" in welcome:
            raise of_kind(welcome["error_kind"], welcome["error"])
        leader = transport.NodeConnection(
            connection, f"Node 0 ({welcome['host']})", self._timeout_s
        )
        own = connection.getsockname()[0]
        return Coordinator(
            self._check,
            welcome["node"],
            welcome["launched"],
            [leader],
            (),
            self._address,
            own,
            welcome["bindings"],
        )

    def _greet(self, connection: socket.socket) -> transport.Message:
        transport.write(connection, self._hello, _HELLO_S)
        began = self._clock.read(_HELLO_S)
        # Node 0 answers when all processes have joined, or when its own timeout ends.
        connection.settimeout(_TICK_S)
        while self._clock.read(1.5 * _TICK_S) < began + self._patience + _HELLO_S:
            self._check()
            with suppress(TimeoutError):
                connection.recv(1, socket.MSG_PEEK)
                break
        return transport.read(connection, _HELLO_S)
