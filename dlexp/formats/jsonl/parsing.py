"""Parse records into dicts, with the values that Python's `json` module gives."""

import json
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

Layout = Literal["lines", "objects", "texts"]
"""How a file holds its samples.

- `lines`: an object on each line.
- `objects`: objects in an array, or one after another with any line breaks.
- `texts`: an array of other values. Each becomes the field `text`, as in Hugging Face's `datasets`.
"""


class BadRecord(NamedTuple):
    """A placeholder that `parse` returns for a record that is not a valid JSON object."""

    reason: str
    """Why the record is bad, as the rest of a sentence that starts like "line 3 of a.jsonl"."""
    is_other_encoding: bool = False
    """True if the record would be valid JSON in an encoding such as Windows-1252."""


def parse(records: list[bytes], layout: Layout) -> tuple[list[Any], bool]:
    """Return a dict or a `BadRecord` for each record, and whether all of them are dicts.

    pydantic's parser is several times as fast as `json`, and gives the same values. It refuses a
    few things that `json` takes, such as half a surrogate pair, so `json` has the last word.
    """
    parser = _parse_with_json if records and _is_mostly_escapes(records[0]) else from_json
    try:
        values = [parser(record) for record in records]
    except ValueError:
        values = [_parse_with_json(record) for record in records]
    if layout == "texts":
        values = [value if type(value) is BadRecord else {"text": value} for value in values]
    if set(map(type, values)) <= {dict}:
        return values, True
    return [_as_object(value) for value in values], False


def _is_mostly_escapes(record: bytes) -> bool:
    """Return whether a record is long and full of Unicode escapes, which `json` parses faster."""
    return len(record) > 2000 and record.count(b"\\u", 1000, 1300) > 25


def _parse_with_json(record: bytes) -> Any:
    try:
        # Files that were joined with `cat` have a byte order mark on later lines too.
        return json.loads(record.rstrip().decode("utf-8-sig", "surrogatepass"))
    except UnicodeDecodeError as error:
        reason = f"is not UTF-8: it has the byte 0x{error.object[error.start]:02x}"
        as_latin = _parse_with_json(record.decode("latin-1").encode())
        return BadRecord(reason, type(as_latin) is not BadRecord)
    except json.JSONDecodeError as error:
        return BadRecord(f"is no JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}")
    except (ValueError, RecursionError) as error:
        return BadRecord(f"is no JSON: {error}")


def _as_object(value: Any) -> Any:
    if type(value) in (dict, BadRecord):
        return value
    names = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
    return BadRecord(f"holds {names.get(type(value), 'a number')}, and no object")


def column_of(objects: list[dict[str, Any]], keys: tuple[str, ...]) -> list[Any]:
    """Return each object's value under the first of these keys that it has, or else None."""
    if len(keys) == 1:
        (key,) = keys
        return [one.get(key) for one in objects]
    return [next((one[key] for key in keys if key in one), None) for one in objects]
