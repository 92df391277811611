"""Let numba load and compile, whatever the user's script has changed in the process.

Training scripts replace `print` so that only one rank prints, turn warnings into errors, and log
at DEBUG level. numba refuses the first, can fail on the second, and floods the third.
"""

import builtins
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from dlexp.runtime import process_state


@cache
def _original_builtins() -> dict[str, Any]:
    """Return Python's own built-in functions. The interpreter keeps those that were replaced."""
    found = {
        function.__name__: function
        for function in gc.get_referrers(builtins)
        if isinstance(function, BuiltinFunctionType) and function.__self__ is builtins
    }
    found.pop("__import__", None)  # an import hook must go on finding modules
    if "print" not in found:  # gc.freeze() hides them from the collector
        found["print"] = _under_the_name_of_print(builtins.print)
    return found


def _under_the_name_of_print(function: Any) -> Any:
    if isinstance(function, BuiltinFunctionType):
        return function

    def print(*values: Any, **options: Any) -> None:
        function(*values, **options)

    print.__module__ = "builtins"
    return print


@contextmanager
def defaults_restored(*, including_print: bool) -> Iterator[None]:
    """Give numba the settings that it expects in this block, and the script its own afterwards.

    Args:
        including_print: Whether `print` is restored too. numba needs that only while it loads.
            Compiling takes much longer, and other threads must keep the script's `print` meanwhile.
    """
    current, originals = vars(builtins), _original_builtins()
    replaced = {
        name: current[name]
        for name, original in originals.items()
        if current.get(name, original) is not original and (including_print or name != "print")
    }
    logger = logging.getLogger("numba")
    inherits_debug = logger.level == logging.NOTSET and logger.isEnabledFor(logging.DEBUG)
    try:
        current.update({name: originals[name] for name in replaced})
        if inherits_debug:
            logger.setLevel(logging.INFO)
        with process_state.ignoring("", ".*(numba|llvmlite|dlexp)"), np.errstate(all="ignore"):
            yield
    finally:
        for name, replacement in replaced.items():
            if current[name] is originals[name]:  # or else another thread has replaced it anew
                current[name] = replacement
        if inherits_debug:
            logger.setLevel(logging.NOTSET)
