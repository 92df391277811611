"""Change process-wide settings, and restore them when dlexp no longer needs them.

dlexp runs inside its users' programs. `dlexp.batches` and each command stay inside `held` from
opening to closing, and the changes made meanwhile are undone when the last of them leaves it.
dlexp's own child processes never enter `held`, so changes there are permanent.
"""

import logging
import os
import random
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_lock = threading.RLock()
_holders = 0
_undo: list[Callable[[], object]] = []


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that held the old lock does not exist in the child


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def held() -> Iterator[None]:
    """Keep this module's changes in force for the block. The last block to end undoes them."""
    global _holders
    with _lock:
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            while _undo and not _holders:
                _undo.pop()()


def undo_later(undo: Callable[[], object]) -> None:
    """Call `undo` when the last `held` block ends, in whichever thread that happens.

    Outside any such block, `undo` is never called.
    """
    with _lock:
        if _holders:
            _undo.append(undo)


def set_variable(name: str, value: str) -> None:
    """Set an environment variable until `held` ends. A later value from the program is kept."""
    before = os.environ.get(name)
    os.environ[name] = value

    def undo() -> None:
        if os.environ.get(name) != value:
            return
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before

    undo_later(undo)


def default_variable(name: str, value: str) -> None:
    """Set an environment variable as `set_variable` does, unless it is already set."""
    if name not in os.environ:
        set_variable(name, value)


def quieten(logger_name: str, level: int) -> None:
    """Set the level of a library's logger until `held` ends."""
    logger = logging.getLogger(logger_name)
    if (before := logger.level) != level:
        logger.setLevel(level)
        undo_later(lambda: logger.setLevel(before))


@contextmanager
def keeping_random() -> Iterator[None]:
    """Restore the state of Python's `random` module after the block.

    rich, MLflow and Ray draw from it when they are imported, which would change a seeded program.
    """
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def ignoring(message: str, module: str = "") -> Iterator[None]:
    """Ignore matching warnings in the block. Unlike `catch_warnings`, this is thread-safe.

    Args:
        message: A regular expression for the start of the warning's text.
        module: A regular expression for the start of the name of the module that warns.
    """
    entry = ("ignore", re.compile(message, re.IGNORECASE), Warning, re.compile(module), 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the program has reset the filters meanwhile
            filters.remove(entry)
