"""Walk a nested batch, to move each of its tensors to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from dlexp.contracts import Adj, Batch


def map_movable(batch: Batch, move: Callable[[Any], Any]) -> Batch:
    """Return a copy of the batch with `move` applied to everything that has a `to` method.

    Lists, tuples, mappings and dataclasses are searched at any depth. `id` stays as it is.

    Args:
        batch: The batch, which is not changed.
        move: Takes a tensor or another object with `to`, and returns its replacement.

    Example:
        on_gpu = map_movable(batch, lambda value: value.to("cuda"))
    """
    return {name: value if name == "id" else _mapped(value, move) for name, value in batch.items()}


def _mapped(value: Any, move: Callable[[Any], Any]) -> Any:
    if isinstance(value, PackedSequence):  # torch needs its `batch_sizes` to stay on the host
        names = ("data", "sorted_indices", "unsorted_indices")
        return value._replace(**{name: _mapped(getattr(value, name), move) for name in names})
    if callable(getattr(value, "to", None)) and not isinstance(value, Adj):
        return move(value)  # the object's own `to` knows which of its parts to move
    if isinstance(value, list | tuple):
        items = [_mapped(item, move) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict) and type(value) is not dict:  # such as a dict with attribute access
        moved = copy.copy(value)
        for name, item in value.items():
            moved[name] = _mapped(item, move)
        return moved
    if isinstance(value, Mapping):
        return {name: _mapped(item, move) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _mapped(getattr(value, field.name), move))
    return value
