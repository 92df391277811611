"""The local servers of one command. Each starts at most once."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

from dlexp.contracts import Storage
from dlexp.demo.servers.daemon import HOST, Daemon
from dlexp.results.schema import LocalServer
from dlexp.runtime import process_state

ROOT = "bench"
"""The bucket, or the folder of the namespace, that every local server has."""


@dataclass(frozen=True)
class Server:
    about: LocalServer
    settings: dict[str, Any] = field(repr=False)
    """The storage keys that reach it."""
    backing: Storage = field(repr=False)
    """What is written here appears under `ROOT`."""
    daemon: Daemon
    in_memory: bool = False

    def reach(self, storage: Storage) -> Storage:
        """The storage, pointed at this server."""
        keys = type(storage).model_fields
        ours = {key: value for key, value in self.settings.items() if key in keys}
        return storage.model_copy(update={"root": ROOT, "local": False, **ours})


class Servers:
    def __init__(
        self,
        say: Callable[[str], None] = lambda text: None,
        check_interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        self.check_interrupt = check_interrupt
        self._say = say
        self._owner = os.getpid()
        self._daemons: list[Daemon] = []
        self._started: dict[Hashable, Server] = {}

    def get(self, start: Callable[..., Server], *arguments: Hashable) -> Server:
        """What `start(self, *arguments)` returned the first time."""
        if (start, arguments) not in self._started:
            _bypass_proxy()
            self._started[start, arguments] = start(self, *arguments)
        return self._started[start, arguments]

    def daemon(self, name: str) -> Daemon:
        self._say(f"  starting a local {name}...")
        self._daemons.append(Daemon(name))
        return self._daemons[-1]

    def close(self) -> None:
        while self._daemons and os.getpid() == self._owner:
            self._daemons.pop().stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _bypass_proxy() -> None:
    """Clients would send even loopback requests to a company's proxy."""
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if exempt != "*" and HOST not in exempt.split(","):
            for name in ("no_proxy", "NO_PROXY"):
                process_state.set_variable(name, f"{exempt},{HOST}".lstrip(","))
