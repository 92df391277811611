"""The files through which a script's processes and the watching process talk.

    options.json      what was asked for
    PID-TIME.log      a line of JSON for each pass, batch and note of one process
    PID-TIME.costs    the latest totals of one `Profile`
    PID.signals       a byte for each signal that one process has handled
    *.json            the pause, orders and answers of `explain`

Each is written at once, so that a script that is killed has lost nothing.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from . import VARIABLE
from .signals import open_for_appending

FOLDER = Path(os.environ.get(VARIABLE, ""))
"""As the script's processes see it."""
FAILURE = "failure.json"
"""Holds the error that keeps a paused process from running trials."""


def read(file: Path) -> Any:
    """Return its content, or None if it is not there."""
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        return None


def write(file: Path, content: Any) -> None:
    """A reader sees the whole file or none of it."""
    partial = file.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(content))
    partial.replace(file)


@cache
def options() -> dict[str, Any]:
    return read(FOLDER / "options.json") or {}


def new_file(suffix: str) -> Path:
    return FOLDER / f"{os.getpid()}-{time.time_ns()}{suffix}"


@cache
def _descriptor(process: int) -> int:
    return open_for_appending(new_file(".log"))


def append(line: str) -> None:
    with suppress(OSError):  # a full disk must not end the training; the reader notices the gap
        os.write(_descriptor(os.getpid()), f"{line}\n".encode())


@cache
def note(text: str, kind: str = "notes") -> None:
    """Add to the result's `notes` or `warnings`, once."""
    append(json.dumps({kind: text}))
