"""What devices with memory of their own share."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from dlexp.contracts import Adj, Batch


def map_movable(batch: Batch, move: Callable[[Any], Any]) -> Batch:
    """A copy with `move` applied to each tensor, and to whatever else has `to`, but for `id`."""
    return {name: value if name == "id" else _mapped(value, move) for name, value in batch.items()}


def _mapped(value: Any, move: Callable[[Any], Any]) -> Any:
    if isinstance(value, PackedSequence):  # torch needs its `batch_sizes` on the host
        names = ("data", "sorted_indices", "unsorted_indices")
        return value._replace(**{name: _mapped(getattr(value, name), move) for name in names})
    if callable(getattr(value, "to", None)) and not isinstance(value, Adj):
        return move(value)  # it knows best which of its parts move
    if isinstance(value, list | tuple):
        items = [_mapped(item, move) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, Mapping):
        return {name: _mapped(item, move) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _mapped(getattr(value, field.name), move))
    return value
