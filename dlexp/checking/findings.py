"""The outcome of one check."""

from typing import Literal, NamedTuple

from dlexp.errors import DlexpError


class Finding(NamedTuple):
    outcome: Literal["passed", "FAILED", "not tried"]
    name: str
    text: str
    """What was seen. Unless it passed, also what to do."""


class NotTried(DlexpError):
    """What a check needs is not here."""
