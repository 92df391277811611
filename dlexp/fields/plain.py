"""The kinds whose values stay a list in the batch: `text`, `json` and `bytes`."""

import json
from typing import Any

from dlexp.errors import Unsupported
from dlexp.fields.base import Kind


def as_text(value: Any) -> str:
    """Return a string as it is, and decode bytes as UTF-8 without their byte order mark."""
    if isinstance(value, bytes | memoryview):
        try:
            return str(value, "utf-8").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            raise Unsupported(
                f"it is not UTF-8 (at byte {error.start}). Convert it, or use the kind bytes"
            ) from None
    if not isinstance(value, str):
        raise ValueError(f"it is {'null' if value is None else repr(value)[:40]}, and no text")
    return value


class Text(Kind):
    def decode(self, value: Any) -> str | None:
        return None if value is None else as_text(value)


class Json(Kind):
    def decode(self, value: Any) -> Any:
        """Parse bytes and text, except the strings of a JSON file, which are parsed already."""
        is_text = isinstance(value, str) and self.setting.facts["format"] != "jsonl"
        if is_text or isinstance(value, bytes | memoryview):
            return json.loads(value if is_text else bytes(value))
        return value.tolist() if hasattr(value, "tolist") else value


class RawBytes(Kind):
    def decode(self, value: Any) -> bytes | None:
        if value is None or isinstance(value, bytes | memoryview):
            return None if value is None else bytes(value)
        return as_text(value).encode(errors="surrogatepass")
