"""Pickle a user's objects for a process that was not forked, so that it sees what a fork would.

A spawned worker imports the user's modules anew, and does not run the script or the notebook. So
the pickle carries the code of whatever it could not import, and the current values of the plain
variables in the user's own modules and classes.
"""

import io
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from dlexp.runtime.user_code import is_users_file

SPAWNED_MAIN = "__mp_main__"
"""The script's module name in a process that multiprocessing has spawned."""
_SCALARS = (bool, int, float, str, type(None))
_MOST_ITEMS = 1000  # a longer list or dict is data, which the module makes for itself
Variable = tuple[str, str | None, str, Any]
"""A module's name, a class's name or None, the variable's name, and its value."""


def dumps(content: Any, script_names: Iterable[str] = ()) -> bytes:
    """Return a pickle of the content, which `pickle.loads` opens in any process.

    Args:
        content: Any object, also a lambda or an instance of a class that the script defines.
        script_names: Names in `__main__` that the other process will look up by name.
    """
    import cloudpickle

    main = sys.modules["__main__"]
    script = {name: getattr(main, name) for name in script_names if hasattr(main, name)}
    classes = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            name = value.__qualname__ if isinstance(value, type) else None
            if name and vars(main).get(name) is value:
                classes[name] = value
            return super().reducer_override(value)

    pickler = Pickler(file := io.BytesIO())
    pickler.dump(script)
    pickler.dump(content)
    pickler.dump({name: kind for name, kind in classes.items() if kind.__module__ == "__main__"})
    return pickle.dumps(_Packed(os.getpid(), list(_variables()), file.getvalue()))


def can_pickle(content: Any) -> bool:
    """Return whether `dumps` succeeds on the content."""
    try:
        dumps(content)
    except Exception:
        return False
    return True


class ByValue:
    """A wrapper that unpickles as its content. It uses `dumps`, or plain pickle if that fails."""

    def __init__(self, content: Any, script_names: Iterable[str] = ()) -> None:
        self._content, self._script_names = content, script_names

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (dumps(self._content, self._script_names),)
        except Exception:  # such as a multiprocessing.Value, which only spawning can pass on
            return _itself, (self._content,)


def _itself(content: Any) -> Any:
    return content


class _Packed:
    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._parts


def _unpack(sender: int, variables: list[Variable], data: bytes) -> Any:
    elsewhere, main = os.getpid() != sender, sys.modules["__main__"]
    unpickler = pickle.Unpickler(io.BytesIO(data))
    script = unpickler.load()
    if elsewhere:
        vars(main).update(script)
    content = unpickler.load()
    classes = unpickler.load()
    if elsewhere:
        vars(main).update(classes)  # so that their instances can be pickled on the way back
        _assign(variables)
    return content


def _assign(variables: list[Variable]) -> None:
    """Set the variables of the modules that the content has imported, and import no others."""
    for module_name, class_name, name, value in variables:
        if module_name not in sys.modules:
            continue
        owner: Any = sys.modules[module_name]
        with suppress(AttributeError, TypeError):  # such as a class that this process lacks
            owner = getattr(owner, class_name) if class_name else owner
            present = vars(owner).get(name)
            # Other objects may refer to a list or dict, so it is changed in place.
            if type(present) is type(value) is list:
                present[:] = value
            elif type(present) is type(value) is dict:
                present.clear()
                present.update(value)
            else:
                setattr(owner, name, value)


def _variables() -> Iterator[Variable]:
    for module_name, namespace in _own_modules():
        for name, value in list(namespace.items()):
            if _is_setting(name, value):
                yield module_name, None, name, value
            elif isinstance(value, type) and value.__module__ == module_name:
                for attribute, own in list(vars(value).items()):
                    if not attribute.endswith("_") and _is_setting(attribute, own):
                        yield module_name, name, attribute, own


def _own_modules() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and globals of each of the user's imported .py modules, except `__main__`."""
    for name, module in list(sys.modules.items()):
        # What the script defines travels as code, with the globals that it uses.
        if type(module) is not ModuleType or "__main__" in (name, vars(module).get("__name__")):
            continue
        file = vars(module).get("__file__")
        if is_users_file(file) and str(file).endswith(".py"):
            yield name, vars(module)


def _is_setting(name: str, value: Any) -> bool:
    """Return whether a variable is copied to the other process: it must be public and plain data.

    Private variables are left out, since they tend to record what one process has set up.
    """
    return not name.startswith("_") and _is_plain(value)


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in _SCALARS:
        return True
    if type(value) not in (list, tuple, dict) or len(value) > _MOST_ITEMS or not depth:
        return False
    items = [*value, *value.values()] if type(value) is dict else value
    return all(_is_plain(item, depth - 1) for item in items)
