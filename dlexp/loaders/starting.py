"""Start worker processes safely in a process where a storage client has run."""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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


def main_hider(work: Work | None) -> Callable[[], AbstractContextManager[None]]:
    """Return a context manager that hides `__main__` while a worker is spawned.

    A spawned worker runs the main script again. The user did not ask for spawn, so that script
    may lack a guard. Nothing is hidden if `work` is None, or needs the script's own code.
    """
    return nullcontext if work is None or b"__main__" in pickle.dumps(work) else _main_hidden


@contextmanager
def _main_hidden() -> Iterator[None]:
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
