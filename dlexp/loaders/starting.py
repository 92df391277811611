"""Choose how worker processes start, so that they run the user's code as it is at that moment.

A forked worker has that code already. Forking is unsafe once a cloud client or Ray has run, so
workers are then spawned, and get a pickle of the work.
"""

import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

from dlexp.contracts import Work
from dlexp.errors import DlexpError, UsageError, describe
from dlexp.runtime import by_value, forking


class CannotStart(DlexpError):
    """The work cannot go to another process. `reason` is a clause that says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"Loading cannot go to a worker process: {self.reason.rstrip('.')}."

    def note(self, instead: str) -> str:
        """Return the warning for a trainer, where `instead` says how loading then runs."""
        return f"{self} It runs {instead}."


def start_method(asked: str) -> str | None:
    """Return the start method for a `loader.start_method`. None is the program's own default."""
    client = forking.hazard()
    if asked == "fork" and client:
        raise UsageError(
            f"{client} has run in this process, and forked workers would hang. "
            "Use loader.start_method=auto."
        )
    if asked == "auto":
        return "spawn" if client else None
    return asked


def default_method() -> str:
    """Return the program's start method, without fixing it as `get_start_method()` would."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def packed(content: Any, work: Work) -> bytes:
    """Return a pickle of the work or its source for a spawned worker, or raise `CannotStart`."""
    try:
        return by_value.dumps(content, work.script_names)
    except Exception as error:
        client = forking.hazard()
        why = f"forking is unsafe after {client} has run" if client else "workers are spawned"
        raise CannotStart(f"{why}, and your code cannot be pickled: {describe(error)}") from None


@contextmanager
def children_allowed() -> Iterator[None]:
    """Let a daemonic process, such as a worker of a `multiprocessing.Pool`, start workers.

    multiprocessing forbids that, because ending the daemon would leave its children behind. Our
    workers end with their parent by themselves.
    """
    process = multiprocessing.current_process()
    if not process.daemon:
        yield
        return
    process.daemon = False
    try:
        yield
    finally:
        process.daemon = True


def main_hider(work: Work | None) -> Callable[[], AbstractContextManager[None]]:
    """Return a context manager that keeps a spawned worker from running the main script again.

    The user did not ask for spawn, so the script may lack a guard. Nothing is hidden if `work` is
    None, or if its pickle names code that only the script can provide.
    """
    if work is None:
        return nullcontext
    return nullcontext if _needs_the_script(work) else script_hidden


def _needs_the_script(work: Work) -> bool:
    carried = work.by_value and by_value.can_pickle(work.source)
    try:
        return b"__main__" in pickle.dumps(work.store if carried else work)
    except Exception:  # spawning may still succeed, and otherwise says what is wrong
        return True


@contextmanager
def script_hidden() -> Iterator[None]:
    """Replace `__main__` for the block by a copy that does not tell which file it came from.

    A process that was itself spawned, as by `torch.multiprocessing.spawn`, is left as it is. Its
    script evidently has a guard, and pickles refer to the script's classes only by name.
    """
    main, copy = sys.modules["__main__"], ModuleType("__main__")
    if main.__name__ == by_value.SPAWNED_MAIN:
        yield
        return
    vars(copy).update(vars(main), __file__=None, __spec__=None)
    sys.modules["__main__"] = copy
    try:
        yield
    finally:
        sys.modules["__main__"] = main
