"""Apply `dlexp.compile` to a script's Dataset, for as long as a loader takes it.

The script keeps its own object. So whatever it changes between epochs still reaches the workers.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from . import log
from .callables import attributes_of, datasets_in


@contextmanager
def compiled(dataset: Any) -> Iterator[bool]:
    """Compile the dataset and those that it wraps within the block. Yield whether any was."""
    with ExitStack() as undo:
        yield sum(_compile(part, undo) for part in datasets_in(dataset)) > 0


@cache
def _compiler() -> Any:
    """Return a `dlexp.transforms.datasets.InPlace`, or None if this Python cannot import it."""
    try:
        import_module("dlexp").compile  # noqa: B018 - this import leaves the generators alone
        return import_module("dlexp.transforms.datasets").InPlace(log.note)
    except Exception as error:
        log.note(f"Nothing is compiled, since the script cannot import dlexp: {error}", "warnings")
        return None


def _compile(dataset: Any, undo: ExitStack) -> bool:
    if not callable(attributes_of(dataset).get("transform")):
        return False
    logger = logging.getLogger("dlexp")
    logger.addFilter(_to_result)
    try:
        return _compiler() is not None and undo.enter_context(_compiler().compiled(dataset))
    except Exception as error:
        name = type(dataset).__name__
        log.note(f"{name} runs as it is, since dlexp.compile failed there: {error!r}", "warnings")
        return False
    finally:
        logger.removeFilter(_to_result)


def _to_result(record: logging.LogRecord) -> bool:
    """Send dlexp's message to the result, and keep it out of the script's own logs."""
    log.note(record.getMessage())
    return False
