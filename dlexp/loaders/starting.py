"""Start DataLoader workers safely in a process where a storage client has run."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from dlexp import forking
from dlexp.contracts import Work
from dlexp.errors import UsageError


def start_method(asked: str) -> str | None:
    """None is DataLoader's own default."""
    client = forking.hazard()
    if asked == "fork" and client:
        raise UsageError(
            f"{client} has run in this process, and forked workers would hang. "
            "Use loader.start_method=auto."
        )
    if asked == "auto":
        return "spawn" if client else None
    return asked


@contextmanager
def main_hidden(work: Work) -> Iterator[None]:
    """A spawned worker runs the user's script again, unless there seems to be none.

    The user did not ask for spawn, so the script may lack a `__main__` guard.
    """
    main = sys.modules["__main__"]
    if b"__main__" not in pickle.dumps(work):  # else the worker needs the script's own code
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
