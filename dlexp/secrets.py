"""Keep credentials out of everything that dlexp prints or stores."""

import re
from typing import Any

MASK = "***"
_SECRET_NAME = (
    r"(?:secret|password|passwd|token|credential|signature|api_?key|access_?key|account_?key)"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}(?:s|_?key|_?id)?$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)(?!\d+/)\S+(?=@)")  # digits and a slash: a port
_ASSIGNMENT = re.compile(rf"({_SECRET_NAME}(?:s|_?key|_?id)?=)[^\s&'\"]+", re.IGNORECASE)


def redact(value: Any) -> Any:
    """A copy of text, or of nested lists and mappings, with its secrets masked."""
    if isinstance(value, dict):
        return {
            key: MASK if _is_secret(str(key), item) else redact(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, str):
        return _ASSIGNMENT.sub(rf"\1{MASK}", _URL_PASSWORD.sub(rf"\1{MASK}", value))
    return value


def _is_secret(key: str, value: Any) -> bool:
    return value is not None and _SECRET_KEY.search(key) is not None
