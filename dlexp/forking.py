"""Some clients run threads of their own, and hang in a child that is forked after they started."""

import os
import sys
from importlib import import_module

from dlexp.errors import DlexpError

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
    if _started.setdefault(client, os.getpid()) != os.getpid() and client == "obstore":
        raise DlexpError(
            "obstore would hang here: this process was forked from one that had used it. "
            "Start it with spawn, or use storage.client=boto3."
        )


def hazard() -> str | None:
    """The client that makes it unsafe to fork this process, if there is one."""
    return next(iter(_started), None)
