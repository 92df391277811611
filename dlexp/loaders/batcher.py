"""Join decoded rows and cut them into batches, for every loader."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dlexp.contracts import Batch, Rows
from dlexp.errors import UsageError


class Piece(NamedTuple):
    """The rows of a run of tasks. Fewer than `planned` if some were skipped; None if all were."""

    rows: Rows | None
    planned: int


def rebatch(pieces: Iterable[Piece], batch_size: int) -> Iterator[Batch]:
    """Cut at every `batch_size` planned rows, so a skipped sample shortens only its own batch.

    That keeps the number of batches, which ranks must agree on. A piece that is exactly one
    batch is passed on without a copy.
    """
    held: list[Rows] = []
    room = batch_size
    for rows, planned in pieces:
        if rows and planned == room == batch_size:
            held.append(rows)
            rows = None  # a batch must be free for reuse as soon as its consumer drops it
            yield _flush(held)
            continue
        done = 0
        while done < planned:
            take = min(room, planned - done)
            if rows and done < len(rows["id"]):
                held.append({name: column[done : done + take] for name, column in rows.items()})
            done, room = done + take, room - take
            if room == 0:
                room = batch_size
                if held:
                    yield _flush(held)
    if held:
        yield _flush(held)


def _flush(held: list[Rows]) -> Batch:
    batch = join(held)
    held.clear()
    return batch


def join(parts: Sequence[Rows]) -> Batch:
    """All the parts' rows as tensors. A single part is not copied."""
    if len(parts) == 1:
        return {name: tensor(column) for name, column in parts[0].items()}
    check_alike(parts)
    return {name: torch.cat([tensor(part[name]) for part in parts]) for name in parts[0]}


def tensor(column: Any) -> torch.Tensor:
    return column if isinstance(column, torch.Tensor) else torch.from_numpy(column)


def check_alike(parts: Sequence[Rows]) -> None:
    """Refuse rows that cannot share a batch; torch would promote differing types in silence."""
    for name, first in parts[0].items():
        for part in parts[1:]:
            other = part[name]
            same = other.shape[1:] == first.shape[1:] and other.dtype == first.dtype
            if not same and _kind(other) != _kind(first):
                raise UsageError(
                    f"Samples {int(parts[0]['id'][0])} and {int(part['id'][0])} cannot share a "
                    f"batch: '{name}' is {_kind(first)} in one and {_kind(other)} in the other. "
                    "Crop or resize them to one shape, or set loader.batch_size=1."
                )


def _kind(column: Any) -> str:
    return f"{str(column.dtype).removeprefix('torch.')} {list(column.shape[1:])}"
