"""Collate rows in a DataLoader worker, so that they are cheap to send to the main process.

Dense samples, such as images, are stacked into tensors in shared memory. Each such tensor holds a
file descriptor, so `stacked_rows` does not turn ids, labels or a table's columns into tensors.
"""

from typing import Any

import numpy as np
from torch.utils.data import default_collate

from dlexp.columns import check_alike, concatenated, is_dense, join, tensor, with_tensors
from dlexp.contracts import COLUMN, Rows


def whole_batch(parts: list[Rows]) -> Rows:
    """Return the rows of the only task, for a source in which one task is a whole batch.

    Arrays are converted to tensors where possible, because those travel in shared memory.
    """
    return with_tensors(parts[0])


def stacked_rows(parts: list[Rows]) -> Rows:
    """Concatenate the rows of several tasks into one batch, field by field."""
    # As tensors, a table's columns would each take a file descriptor.
    if any(name.startswith(COLUMN) for name in parts[0]):
        return join(parts)
    check_alike(parts)
    return {name: _stacked([part[name] for part in parts]) for name in parts[0]}


def _stacked(columns: list[Any]) -> Any:
    # Ids and labels travel as arrays. As tensors, each that a trainer keeps would hold a file open.
    if all(isinstance(column, np.ndarray) and column.ndim == 1 for column in columns):
        return np.concatenate(columns)
    if not all(map(is_dense, columns)):
        return concatenated(columns)
    # In a worker, `default_collate` stacks straight into shared memory.
    return default_collate([row for column in columns for row in tensor(column)])
