"""The types in which a check reports its outcome."""

from typing import Literal, NamedTuple

from dlexp.errors import DlexpError


class Finding(NamedTuple):
    """One line of the output of `dlexp check`."""

    outcome: Literal["passed", "FAILED", "not tried"]
    name: str
    text: str
    """The text says what the check saw and, unless it passed, what the user should do."""


class NotTried(DlexpError):
    """A check raises this if something that it needs, such as a library, is absent."""
