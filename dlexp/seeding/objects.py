"""Seed the generator objects that a user's code keeps, such as `self.rng = default_rng()`.

Every worker starts with a copy of such an object. Left alone, all workers would draw the same
numbers, and would draw them again in every epoch. So dlexp searches the user's objects for
generators once in each pass, and seeds them for each sample as it seeds the global ones.
"""

import os
import pickle
import random
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from dlexp.runtime.user_code import is_users_file
from dlexp.seeding.albumentations import owns

_FEW_ITEMS, _MOST_ITEMS = 64, 1000
_MOST_VISITS = 100_000
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic)


class Generators:
    """Some generator objects, each with a number that sets its draws apart from the others'."""

    def __init__(self, found: list[tuple[str, Any]]) -> None:
        """`found` has each generator with the path by which the search reached it."""
        # Generators in equal states get equal numbers. Users seed two alike on purpose, so that an
        # image and its mask get the same crop.
        numbers: dict[bytes, int] = {}
        self._numbered = []
        for path, generator in found:
            number = numbers.setdefault(_fingerprint(generator), zlib.crc32(path.encode()))
            self._numbered.append((generator, number))
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._numbered)

    def seed(self, seed: int) -> None:
        """Seed them all for one sample."""
        for generator, number in self._numbered:
            _seed(generator, (seed ^ number) & 0xFFFFFFFF)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Keep them from the loader's other threads for the block, and then restore them."""
        with self._lock:
            states = [_state(generator) for generator, _ in self._numbered]
            try:
                yield
            finally:
                for (generator, _), state in zip(self._numbered, states, strict=True):
                    _restore(generator, state)


class GeneratorSearch:
    """Remembers the generators of one source, until the trainer may have changed that source."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, int], tuple[object, Generators]] = {}
        """The generators found so far, by process id and by the source's `id()`. Each entry also
        holds its source, so that Python cannot reuse that `id()`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return GeneratorSearch, ()

    def within(self, source: object) -> Generators:
        """Return the generators that the source's code can reach. Any thread may call this."""
        key = os.getpid(), id(source)
        if (entry := self._found.get(key)) is None:
            entry = self._found.setdefault(key, (source, Generators(_search(source))))
        return entry[1]

    def forget(self) -> None:
        """Make the next `within` search again."""
        self._found = {}


def _search(root: object) -> list[tuple[str, Any]]:
    """Walk depth first through all that `root` refers to. None of the user's code is called."""
    torch = import_module("torch")
    numpy_global = vars(np.random.mtrand)["_rand"]
    seeded_already = [vars(random)["_inst"], numpy_global, torch.default_generator]
    seen: dict[int, object] = {id(generator): generator for generator in seeded_already}
    found, waiting = [], [("", root)]
    while waiting and len(seen) < _MOST_VISITS:
        path, value = waiting.pop()
        kind = type(value)
        if id(value) in seen or issubclass(kind, _PLAIN) or kind is torch.Tensor:
            continue
        seen[id(value)] = value
        if _is_generator(value):
            found.append((path, value))
        else:
            waiting += reversed([(f"{path}.{name}", part) for name, part in _parts(value)])
    return found


def _parts(value: Any) -> list[tuple[object, Any]]:
    """Return what an object refers to, each with a name that is the same in every run."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(enumerate(dict.values(value))) if _may_hold_code(dict.values(value)) else []
    if kind in (list, tuple):
        return list(enumerate(value)) if _may_hold_code(value) else []
    if kind is FunctionType:
        return _parts_of_function(value)
    if kind is MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if kind is BuiltinMethodType:
        return [("self", value.__self__)]
    if kind in (staticmethod, classmethod):
        return [("function", value.__func__)]
    if kind is partial:
        return [("function", value.func), ("args", value.args), ("keywords", value.keywords)]
    if issubclass(kind, type):
        return _parts_of_class(value)
    if issubclass(kind, ModuleType):
        return []
    attributes: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        attributes = dict(object.__getattribute__(value, "__dict__"))
    attributes |= _slots(value)
    parts = [(name, part) for name, part in attributes.items() if not owns(kind, name)]
    return [*parts, ("class", kind)]


def _slots(value: Any) -> dict[str, Any]:
    """Return the attributes that an object keeps in the `__slots__` of its class and its bases."""
    found = {}
    for kind in reversed(type(value).__mro__):
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError, TypeError):  # the slot has no value yet
                        found[name] = slot.__get__(value)
    return found


def _may_hold_code(items: Any) -> bool:
    """Return False for a long list of paths, labels or records, which is not worth a search."""
    if len(items) <= _FEW_ITEMS:
        return True
    return len(items) <= _MOST_ITEMS and bool(type(next(iter(items))).__dictoffset__)


def _parts_of_class(kind: type) -> list[tuple[object, Any]]:
    """Return the class's attributes and bases to search. Of a library's class, only attributes that
    are generators are taken, as MONAI has one."""
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    is_users = kind.__module__ == "__main__" or is_users_file(file)
    parts = [(name, part) for name, part in vars(kind).items() if is_users or _is_generator(part)]
    return [*sorted(parts, key=lambda part: part[0]), ("bases", kind.__bases__)]


def _parts_of_function(function: FunctionType) -> list[tuple[object, Any]]:
    """Return its closure and defaults, and for a user's function the globals that it names."""
    code = function.__code__
    parts: list[tuple[object, Any]] = [("defaults", function.__defaults__)]
    parts.append(("keyword defaults", function.__kwdefaults__))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            parts.append((name, cell.cell_contents))
    if is_users_file(code.co_filename):
        names = sorted(names_in(code))
        for name in names:
            parts.append((name, value := function.__globals__.get(name)))
            if type(value) is ModuleType and is_users_file(vars(value).get("__file__")):
                parts += [(f"{name}.{inner}", vars(value).get(inner)) for inner in names]
    return parts


def names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that the code names, also in its nested functions."""
    nested = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if kind is sys.modules["torch"].Generator:
        return bool(value.device.type == "cpu")
    return kind in (random.Random, np.random.RandomState, np.random.Generator)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(seed)
    elif isinstance(bits := generator._bit_generator, np.random.MT19937):
        generator.seed(seed)
    else:
        generator.set_state(dict(type(bits)(seed).state))


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _fingerprint(generator: Any) -> bytes:
    state = _state(generator)
    return pickle.dumps(state if isinstance(state, tuple | dict) else state.numpy())
