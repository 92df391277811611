"""Find what a Dataset calls for each sample: its readers, decoders, transforms and helpers."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from .places import is_users
from .stopwatch import Name

READ, DECODE = Name("read", "read"), Name("decode", "decode")
_LIBRARIES = {
    READ: "PIL.Image:open pathlib:Path.read_bytes numpy:load numpy:fromfile torch:load "
    "torchvision.io:read_file",
    DECODE: "PIL.ImageFile:ImageFile.load PIL.WebPImagePlugin:WebPImageFile.load cv2:imread "
    "cv2:imdecode torchvision.io:decode_image torchvision.io:decode_jpeg torchvision.io:read_image "
    "soundfile:read torchaudio:load",
}
_CONTAINER_ATTRIBUTES = ("transforms", "transform", "lambd", "_modules")
_MOST = 64
"""How many entries of a list are looked at. A longer one holds samples, or parts that are alike."""


class Slot(NamedTuple):
    """An attribute of a class or module, or an entry of a list or dict, that holds a callable."""

    owner: Any
    key: Any
    name: Name


def datasets_in(dataset: Any, depth: int = 8) -> Iterator[Any]:
    """Yield the dataset, and those that it wraps."""
    yield dataset
    base = sys.modules["torch.utils.data.dataset"].Dataset
    for key, value in list(getattr(dataset, "__dict__", {}).items()) if depth else ():
        for part in value if key == "datasets" and isinstance(value, (list, tuple)) else [value]:
            if isinstance(part, base) or (key == "dataset" and hasattr(part, "__dict__")):
                yield from datasets_in(part, depth - 1)


def slots_of(dataset: Any) -> list[Slot]:
    """Return each once. The slots of a library's functions come first."""
    known = list(_library_slots())
    names = {id(getattr(slot.owner, slot.key)): slot.name for slot in known}
    found = {(id(slot.owner), slot.key): slot for slot in known}
    for part in islice(datasets_in(dataset), _MOST):
        for slot in (*_of_attributes(part), *_of_code(type(part), names)):
            found.setdefault((id(slot.owner), slot.key), slot)
    return list(found.values())


def _library_slots() -> Iterator[Slot]:
    for name, functions in _LIBRARIES.items():
        for function in functions.split():
            module, _, path = function.partition(":")
            holder, _, key = path.rpartition(".")
            owner = sys.modules.get(module)
            owner = getattr(owner, holder, None) if holder else owner
            if key in getattr(owner, "__dict__", ()):
                yield Slot(owner, key, name)


def _of_attributes(dataset: Any) -> Iterator[Slot]:
    attributes = getattr(dataset, "__dict__", {})
    for key, value in list(attributes.items()):
        if not (inspect.isfunction(value) and "load" in key):
            yield from _of_transform(attributes, key)
        elif is_users(value.__code__.co_filename):
            yield Slot(attributes, key, Name("dataset", value.__name__))


def _of_transform(owner: Any, key: Any, depth: int = 8) -> Iterator[Slot]:
    value = owner[key]
    kind = type(value)
    if not depth or isinstance(value, type):
        return
    if isinstance(value, (list, tuple, dict)):
        for inner in list(islice(value if isinstance(value, dict) else range(len(value)), _MOST)):
            if callable(value[inner]):
                yield from _of_transform(value, inner, depth - 1)
    elif kind.__module__.startswith("dlexp.") and callable(value):
        yield Slot(kind, "__call__", Name("transform", "compiled transform"))
    elif callable(value) and inspect.isfunction(kind.__call__):
        yield Slot(kind, "__call__", Name("transform", kind.__name__))
        attributes = getattr(value, "__dict__", {})
        own = is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
        for inner in list(attributes):
            if own or inner in _CONTAINER_ATTRIBUTES:
                yield from _of_transform(attributes, inner, depth - 1)
    elif _is_plain_function(value) and not isinstance(owner, tuple):
        yield Slot(owner, key, Name("transform", getattr(value, "func", value).__name__))


def _is_plain_function(value: Any) -> bool:
    inner = value.func if type(value).__name__ == "partial" else value
    return inspect.isroutine(inner) and not inspect.isgeneratorfunction(inner)


def _of_code(kind: type, known: dict[int, Name]) -> Iterator[Slot]:
    """Yield the globals and methods that a Dataset class of the user's names while it loads."""
    for method in ("__getitem__", "__getitems__", "__iter__", "__next__"):
        function = getattr(kind, method, None)
        if not inspect.isfunction(function) or not is_users(function.__code__.co_filename):
            continue
        for key in function.__code__.co_names:
            member, value = inspect.getattr_static(kind, key, None), function.__globals__.get(key)
            if _is_helper(member) and not key.startswith("__"):
                yield Slot(kind, key, _helper_name(key))
            elif id(value) in known:
                yield Slot(function.__globals__, key, known[id(value)])
            elif _is_helper(value):
                yield Slot(function.__globals__, key, _helper_name(key))
            elif callable(value) and not inspect.isroutine(value):
                yield from _of_transform(function.__globals__, key)


def _is_helper(value: Any) -> bool:
    if not inspect.isfunction(value) or inspect.isgeneratorfunction(value):
        return False
    return is_users(value.__code__.co_filename)


def _helper_name(key: str) -> Name:
    return Name("transform" if re.search("transform|augment", key) else "dataset", key)
