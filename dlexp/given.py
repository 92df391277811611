"""Let a config name the Python objects that were passed to `batches`, `run`, `explain` or `tune`.

The config holds only a target such as `dlexp.given.dataset`, and a name for people. The caller's
own process finds the object itself, and a child process finds a pickle of it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from dlexp.errors import UsageError, describe

FILE_VARIABLE = "DLEXP_GIVEN"
"""Names the file that `write` made, in the environment of child processes."""
_here: ContextVar[Mapping[str, Any] | None] = ContextVar("given", default=None)


def dataset(name: str) -> Any:
    """Return the object that was passed as `dataset=`. `name` is only used in an error."""
    return _find("dataset", name)


def transform(name: str) -> Any:
    """Return the object that was passed as `transform=`. `name` is only used in an error."""
    return _find("transform", name)


def collate_fn(name: str) -> Any:
    """Return the object that was passed as `collate_fn=`. `name` is only used in an error."""
    return _find("collate_fn", name)


def _find(role: str, name: str) -> Any:
    objects = _here.get()
    if objects is None and (file := os.environ.get(FILE_VARIABLE)) and os.path.exists(file):
        import cloudpickle

        objects = cloudpickle.loads(Path(file).read_bytes())
        _here.set(objects)
    if objects is None or role not in objects:
        raise UsageError(f"This config was made with the Python object {name}. Pass {role}= again.")
    return objects[role]


def current() -> Mapping[str, Any] | None:
    """Return the objects that this thread can find, keyed by their argument's name."""
    return _here.get()


@contextmanager
def offered(objects: Mapping[str, Any] | None) -> Iterator[None]:
    """Let this thread find the objects during the block. Their keys are the arguments' names."""
    token = _here.set(objects)
    try:
        yield
    finally:
        _here.reset(token)


def write(objects: Mapping[str, Any], file: Path) -> None:
    """Pickle the objects for child processes. What a notebook defines is pickled with its code."""
    import cloudpickle

    try:
        data = cloudpickle.dumps(dict(objects))
    except Exception as error:
        raise UsageError(
            f"dlexp measures in fresh processes, and {' or '.join(objects)}= cannot be pickled "
            f"for them: {describe(error)}. Open files and connections on first use, not in "
            "__init__."
        ) from None
    file.write_bytes(data)


def are_used(options: str) -> bool:
    """Return whether the text of a part's options names an object that was passed in."""
    return f"{__name__}." in options
