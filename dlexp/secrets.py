"""Keep credentials out of everything that dlexp prints or stores."""

import re
from typing import Any

MASK = "***"
_SECRET_NAME = (
    r"(?:secret|password|passwd|passphrase|token|credential|signature|authorization|cookie"
    r"|connection_?string|(?:api|access|account|private|customer)[_-]?key)(?:s|_?key|_?id)?"
)
_SECRET_KEY = re.compile(rf"(?:{_SECRET_NAME}|(?:^|\.)(?:key|sig|auth))$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)(?!\d+/)\S+(?=@)")  # digits and a slash: a port
_ASSIGNMENT = re.compile(rf"((?:{_SECRET_NAME}|[?&]sig)=)[^\s&'\"]+", re.IGNORECASE)
_ADDRESS_KEY = re.compile(r"(?:^|\.)(?:endpoint(?:_url)?|etcd|master|hosts)$")
_LOGIN = re.compile(r"^((?:\W*\w+://)?+[^:]*:).+(?=@)", re.DOTALL)


def is_secret(key: str) -> bool:
    return _SECRET_KEY.search(key) is not None


def redact(value: Any, key: str = "") -> Any:
    """A copy of text, or of nested lists and mappings, with its secrets masked."""
    if is_secret(key) and value not in (None, "anon", "null"):
        return MASK
    if isinstance(value, dict):
        return {name: redact(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if _ADDRESS_KEY.search(key):  # it may lack a scheme, and its password may hold anything
        value = _LOGIN.sub(rf"\1{MASK}", value)
    return _ASSIGNMENT.sub(rf"\1{MASK}", _URL_PASSWORD.sub(rf"\1{MASK}", value))


def redact_override(word: str) -> str:
    """One KEY=VALUE. Unlike in running text, it is known where the value ends."""
    key, equals, value = word.partition("=")
    names = re.findall(r"[{,]\s*([\w.-]+)\s*:", value) if value.startswith("{") else []
    if any(map(is_secret, [*key.split(".")[:-1], *names])):
        return f"{key}{equals}{MASK}"
    return f"{key}{equals}{redact(value, key)}" if equals else str(redact(word))
