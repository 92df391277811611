"""Track the client libraries that make `fork` unsafe.

Some clients run threads of their own, and hang in a child that is forked after they started.
"""

import os
import sys
from importlib import import_module

from dlexp.errors import DlexpError

_HANG_AFTER_A_FORK = {"obstore": "storage.client=boto3", "ray": "loader=pipeline"}
"""Libraries in which even a new client hangs after a fork, each with a setting that avoids it."""

_started: dict[str, int] = {}
"""The id of the process that first started each client library."""
_loaded: set[str] = set()


def load(client: str) -> None:
    """Import a client library without starting it.

    If the user's program has already imported it, it counts as started, since it may have been.
    """
    if client in sys.modules and client not in _loaded:
        _started.setdefault(client, os.getpid())
    _loaded.add(client)
    import_module(client)


def claim(client: str) -> None:
    """Record that this process starts the client library. Raise if a fork would make it hang."""
    if _started.setdefault(client, os.getpid()) != os.getpid() and client in _HANG_AFTER_A_FORK:
        raise DlexpError(
            f"{client} would hang here: this process was forked from one that had used it. "
            f"Start it with spawn, or use {_HANG_AFTER_A_FORK[client]}."
        )


def hazard() -> str | None:
    """Return the name of a client library that makes forking this process unsafe, or None."""
    return next(iter(_started), None)
