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
"""The shared folder. It is set only in the script's processes."""
FAILURE = "failure.json"
"""The name of the file that holds the error of a paused process that cannot run trials."""


def read(file: Path) -> Any:
    """Return the content of a JSON file, or None if the file is not there."""
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        return None


def write(file: Path, content: Any) -> None:
    """Write a JSON file atomically, so that a reader sees either all of it or none."""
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
    """Add a line to this process's log."""
    with suppress(OSError):  # a full disk must not end the training; the reader notices the gap
        os.write(_descriptor(os.getpid()), f"{line}\n".encode())


@cache
def note(text: str, kind: str = "notes") -> None:
    """Add a text to the result's `notes` or `warnings`, once."""
    append(json.dumps({kind: text}))
