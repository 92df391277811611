"""Choose how worker processes start, so that they run the user's code as it is at that moment.

A fork does that by itself, and is used wherever it is safe. After some storage clients have run it
is not, and a spawned process gets a pickle of the work instead.
"""

import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType

from dlexp.contracts import Work
from dlexp.errors import UsageError
from dlexp.runtime import by_value, forking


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
    except Exception:  # spawning may still manage, and else says what is wrong
        return True


@contextmanager
def script_hidden() -> Iterator[None]:
    """Replace `__main__` by a copy that does not tell which file it came from."""
    main, copy = sys.modules["__main__"], ModuleType("__main__")
    vars(copy).update(vars(main), __file__=None, __spec__=None)
    sys.modules["__main__"] = copy
    try:
        yield
    finally:
        sys.modules["__main__"] = main
