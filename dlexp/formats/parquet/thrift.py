"""Parse Thrift's compact protocol, for the parts of a Parquet file that pyarrow does not show."""

from typing import Any

from dlexp.contracts import Bytes

_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 1, 2, 3, 7, 8, 9, 10, 12
_INTEGERS = (4, 5, 6)


def parse_struct(data: Bytes, at: int = 0) -> tuple[dict[int, Any], int]:
    """Parse the struct at offset `at`, and return its fields by number and its end offset.

    Raise `ValueError` if the struct is damaged.
    """
    try:
        return _value(data, at, _STRUCT)
    except (IndexError, RecursionError):
        raise ValueError("its metadata is cut short") from None


def _varint(data: Bytes, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << (7 * count)
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError("a number in its metadata never ends")


def _value(data: Bytes, at: int, kind: int) -> tuple[Any, int]:
    if kind in _INTEGERS:
        value, at = _varint(data, at)
        return (value >> 1) ^ -(value & 1), at
    if kind in (_TRUE, _FALSE, _BYTE):
        return data[at], at + 1
    if kind in (_DOUBLE, _BINARY):  # Callers need no values of these types, so they are skipped.
        size, at = (8, at) if kind == _DOUBLE else _varint(data, at)
        data[at + size - 1]
        return None, at + size
    if kind in (_LIST, _SET):
        (count, inner), at, items = divmod(data[at], 16), at + 1, []
        count, at = _varint(data, at) if count == 15 else (count, at)
        for _ in range(count):
            item, at = _value(data, at, inner)
            items.append(item)
        return items, at
    if kind != _STRUCT:
        raise ValueError(f"its metadata has the unknown type {kind}")
    fields: dict[int, Any] = {}
    number = 0
    while data[at]:
        (step, inner), at = divmod(data[at], 16), at + 1
        number, at = (number + step, at) if step else _value(data, at, _INTEGERS[0])
        fields[number], at = (inner == _TRUE, at) if inner <= _FALSE else _value(data, at, inner)
    return fields, at + 1
