"""Describe batches as plain data, so that a release's batches can be stored and compared."""

import hashlib
from collections.abc import Mapping
from itertools import islice

NEXT_EPOCH_BATCHES = 2


def plain(value):
    """Return nested lists of the value's content, with the type of each array."""
    if isinstance(value, Mapping):
        return [[key, plain(value[key])] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "to_pylist"):
        return [str(value.type), value.to_pylist()]
    if hasattr(value, "tolist"):
        return [str(value.dtype), value.tolist()]
    return value


def described(batch, keys):
    """Return a batch's ids, and a digest of its values under `keys`: "3 1 2 = 9f86d081884c"."""
    values = plain({key: batch[key] for key in keys})
    digest = hashlib.sha256(ascii(values).encode()).hexdigest()[:12]
    return f"{' '.join(map(str, batch['id'].tolist()))} = {digest}"


def following(batches, keys):
    """Describe the next pass, and the first batches of the pass after it."""
    found = [described(batch, keys) for batch in batches]
    return found + [described(batch, keys) for batch in islice(batches, NEXT_EPOCH_BATCHES)]
