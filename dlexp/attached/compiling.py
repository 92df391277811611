"""Apply `dlexp.compile` to a script's Dataset, for as long as a loader takes it.

The script keeps its own object. So whatever it changes between epochs still reaches the workers.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from . import log
from .callables import datasets_in

_KEYS = ("transform", "transforms")
_compiled: dict[tuple[type, int], tuple[Any, Any]] = {}
"""By a Dataset's class and transform: that transform, to keep its id, and the compiled one."""


@contextmanager
def compiled(dataset: Any) -> Iterator[bool]:
    """Yield whether anything in it is compiled meanwhile."""
    with ExitStack() as undo:
        yield sum(_swap(part, undo) for part in datasets_in(dataset)) > 0


def _swap(dataset: Any, undo: ExitStack) -> bool:
    attributes = getattr(dataset, "__dict__", {})
    transform = attributes.get("transform")
    if not callable(transform) or hasattr(type(dataset), "_uncompiled"):
        return False
    key = type(dataset), id(transform)
    if key not in _compiled:
        _compiled[key] = transform, _compile(dataset)
    if (found := _compiled[key][1]) is None:
        return False
    kind, changes = found
    undo.callback(_restore, dataset, type(dataset), {k: attributes[k] for k in changes}, changes)
    object.__setattr__(dataset, "__class__", kind)
    attributes.update(changes)
    return True


def _restore(dataset: Any, kind: type, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    object.__setattr__(dataset, "__class__", kind)
    for key, value in ours.items():
        if vars(dataset).get(key) is value:
            vars(dataset)[key] = theirs[key]


def _compile(dataset: Any) -> tuple[type, dict[str, Any]] | None:
    """Return the class and the attributes that a compiled copy has. Say what they change."""
    name, logger = type(dataset).__name__, logging.getLogger("dlexp")

    def to_result(record: logging.LogRecord) -> bool:
        log.note(record.getMessage())
        return False

    logger.addFilter(to_result)
    try:
        twin = import_module("dlexp").compile(dataset)
        changes = {k: vars(twin)[k] for k in _KEYS if vars(twin).get(k) is not vars(dataset).get(k)}
        if "transform" not in changes:
            return None
        summary = import_module("dlexp.transforms.compiled").summary(twin.transform.lines())
    except Exception as error:
        log.note(f"{name} runs as it is, since dlexp.compile failed there: {error!r}", "warnings")
        return None
    finally:
        logger.removeFilter(to_result)
    log.note(f"{name}.transform: {summary}.")
    return type(twin), changes
