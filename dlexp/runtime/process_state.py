"""Change a setting of the whole process only for as long as dlexp needs it.

dlexp runs inside its users' programs. `dlexp.batches` and each command hold the process from
opening to closing, and the changes made meanwhile are undone when the last holder lets go. In
dlexp's own child processes nobody holds it, and they stay.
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
    _lock = threading.RLock()  # the thread that held it may not have come along


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def held() -> Iterator[None]:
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
    """Call `undo` when the last holder lets go, which may be in any thread."""
    with _lock:
        if _holders:
            _undo.append(undo)


def set_variable(name: str, value: str) -> None:
    """Set an environment variable. If the program then sets it too, its value stays."""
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
    if name not in os.environ:
        set_variable(name, value)


def quieten(logger_name: str, level: int) -> None:
    """Raise a library's logging level."""
    logger = logging.getLogger(logger_name)
    if (before := logger.level) != level:
        logger.setLevel(level)
        undo_later(lambda: logger.setLevel(before))


@contextmanager
def keeping_random() -> Iterator[None]:
    """Give Python's generator its state back: rich, MLflow and Ray draw from it as they load."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def ignoring(message: str, module: str = "") -> Iterator[None]:
    """Ignore the warnings that match, in this block. Unlike `catch_warnings`, it is thread-safe."""
    entry = ("ignore", re.compile(message, re.IGNORECASE), Warning, re.compile(module), 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the program has reset the filters
            filters.remove(entry)
