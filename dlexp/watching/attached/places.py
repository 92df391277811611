"""Find the line of the user's code that made a DataLoader."""

from __future__ import annotations

import os
import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

_HERE = os.path.dirname(__file__)
_DLEXP = os.path.dirname(os.path.dirname(_HERE))
_NOT_THE_USERS = (os.path.dirname(os.__file__) + os.sep, _DLEXP + os.sep, "<frozen")


def is_users(file: str) -> bool:
    """Return whether a file is the user's own, and not part of a library or of dlexp."""
    return "-packages" + os.sep not in file and not file.startswith(_NOT_THE_USERS)


@dataclass
class Place:
    """The place in the user's script at which a loader was made."""

    calls: tuple[str, ...]
    """Each of the user's lines on the stack, the innermost first."""
    sibling: int
    """Tells apart loaders that one line makes together, such as in a loop over the splits."""
    used: bool = False


_made: dict[int, Place] = {}


def place_of(loader: Any) -> Place:
    """Return where a loader was made. For a copy of a loader, that is where it was first used."""
    if id(loader) not in _made:
        _made[id(loader)] = _find(loader)
        weakref.finalize(loader, _made.pop, id(loader), None).atexit = False
    return _made[id(loader)]


def _find(loader: Any) -> Place:
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_HERE):
            frames.append(frame)
        frame = frame.f_back
    for frame in frames:
        if is_users(frame.f_code.co_filename):
            break
        for value in frame.f_locals.values():  # a trainer is rebuilding the user's loader
            if id(value) in _made and _same_data(value, loader):
                return _made[id(value)]
    own = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    if own and own[0].f_code.co_name == "__init__" and own[0].f_locals.get("self") is loader:
        own = own[1:]  # skip the `__init__` of the user's subclass
    calls = tuple(map(_line, own or frames[:1]))
    waiting = [p.sibling for p in list(_made.values()) if p.calls == calls and not p.used]
    return Place(calls, max(waiting, default=-1) + 1)


def _same_data(original: Any, rebuilt: Any) -> bool:
    dataset = rebuilt.dataset
    return original.dataset is dataset or original.dataset is getattr(dataset, "dataset", None)


def _line(frame: FrameType) -> str:
    file = frame.f_code.co_filename
    return f"{file if file.startswith('<') else os.path.abspath(file)}:{frame.f_lineno}"
