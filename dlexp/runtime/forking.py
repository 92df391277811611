"""Some clients run threads of their own, and hang in a child that is forked after they started."""

import os
import sys
from importlib import import_module

from dlexp.errors import DlexpError

_HANG_AFTER_A_FORK = {"obstore": "storage.client=boto3", "ray": "loader=pipeline"}
"""Even a new client of these does, so each has the setting to use in its place."""

_started: dict[str, int] = {}
"""Each such client that has run, and in which process."""
_loaded: set[str] = set()


def load(client: str) -> None:
    """Import a client without starting it. If the program imported it, it may have started it."""
    if client in sys.modules and client not in _loaded:
        _started.setdefault(client, os.getpid())
    _loaded.add(client)
    import_module(client)


def claim(client: str) -> None:
    """Note that this process starts the client."""
    if _started.setdefault(client, os.getpid()) != os.getpid() and client in _HANG_AFTER_A_FORK:
        raise DlexpError(
            f"{client} would hang here: this process was forked from one that had used it. "
            f"Start it with spawn, or use {_HANG_AFTER_A_FORK[client]}."
        )


def hazard() -> str | None:
    """The client that makes it unsafe to fork this process, if there is one."""
    return next(iter(_started), None)
