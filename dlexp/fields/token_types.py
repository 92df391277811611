"""Check the integer type of a bare token array against its values.

A bare array has no header, so a wrong type would give nonsense without an error. Read too wide,
two ids merge into one that no vocabulary has. Read too narrow, every second value is a high half,
which is almost always zero or near it.
"""

from typing import Literal

import numpy as np

TokenType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"]
SAMPLE_BYTES = 1 << 14
"""How many of an array's first bytes are checked."""

_LARGEST_VOCABULARY = 1 << 21  # the largest in use have about 260,000 tokens
_LOWEST_ID = -100  # labels mark ignored positions with -100, and some tools separate with -1
_LARGEST_HIGH_HALF = 4
_FEWEST_PAIRS = 16
_USUAL_TYPES = ("uint16", "uint32", "int32", "int64")


def why_not_tokens(head: bytes, size: int, dtype: str, vocab_size: int | None) -> str | None:
    """Return the reason why an array cannot hold token ids of this type, or None if it can.

    Args:
        head: The array's first bytes, up to `SAMPLE_BYTES`.
        size: The length of the whole array in bytes.
        dtype: NumPy's name of the type.
        vocab_size: The number of tokens in the vocabulary, if the user gave it.

    Example:
        reason = why_not_tokens(data[:SAMPLE_BYTES], len(data), "uint16", None)
    """
    width = np.dtype(dtype).itemsize
    if size % width:
        return f"its {size:,} bytes are no whole number of {dtype} values"
    values = np.frombuffer(head, dtype, len(head) // width)
    if not len(values):
        return None
    if (lowest := int(values.min())) < _LOWEST_ID:
        return f"as {dtype} it has the id {lowest:,}"
    if (highest := int(values.max())) >= (vocab_size or _LARGEST_VOCABULARY):
        if vocab_size:
            return f"as {dtype} it has the id {highest:,}, beyond dataset.vocab_size={vocab_size}"
        return (
            f"as {dtype} it has the id {highest:,} (if the vocabulary is really that large, set "
            "dataset.vocab_size)"
        )
    low, high = values[::2], values[1::2]
    if width < 8 and len(high) >= _FEWEST_PAIRS:
        is_high_half = (high <= _LARGEST_HIGH_HALF) | (high == np.iinfo(dtype).max)
        if is_high_half.all() and (low > _LARGEST_HIGH_HALF).mean() > 0.4:
            return f"as {dtype} every second id is almost 0, so the ids are wider than that"
    return None


def advice_on_type(head: bytes, size: int, key: str, vocab_size: int | None) -> str:
    """Return a clause that tells the user how to set `key`, with the type that the values fit."""
    fitting = [name for name in _USUAL_TYPES if not why_not_tokens(head, size, name, vocab_size)]
    if not fitting:
        return f"set {key} to the type of its ids, though its values fit none of the usual types"
    # A few wide ids also pass as narrow ones, while the reverse is rare.
    widest = max(fitting, key=lambda name: np.dtype(name).itemsize)
    return f"set {key}={widest}, which its values fit"
