"""What an open dataset promises: it names the bytes of each task, and decodes them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dlexp.contracts.base import (
    ENDLESS,
    Bytes,
    Ranges,
    Read,
    Rows,
    Task,
)
from dlexp.errors import IncompatibleOptions
from dlexp.index import Array
from dlexp.runtime.memory import page_aligned
from dlexp.tally import Tally


class Scope(Protocol):
    """What a loader hands to `Source.decode`."""

    epoch: int
    tally: Tally
    """Its stopwatch is running. Time that is not charged to another stage counts as `decode`."""

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return uninitialised memory for one column: a row of `shape` for each id of the task.

        Where it can be, this is the batch's own memory, and returning it as that column saves a
        copy. The loader owns it, so keep no reference after `decode`.
        """

    def buffer(self, size: int) -> Array:
        """Return `size` uninitialised bytes. They are reused once nothing refers to them."""


@dataclass(slots=True)
class PlainScope:
    """A `Scope` of fresh memory, which is no batch's."""

    epoch: int
    tally: Tally
    rows: int = 1

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty((self.rows, *shape), dtype)

    def buffer(self, size: int) -> Array:
        return page_aligned(size)


class Source(Protocol):
    """An open dataset. It does no I/O: it names byte ranges, and decodes them when they arrive.

    It must be picklable, since workers may be processes, and thread-safe. The Protocols in
    `hooks.py` are what it may offer besides.
    """

    @property
    def details(self) -> dict[str, str]:
        """What actually runs where the config says `auto`, for the result."""

    @property
    def sample_bytes(self) -> int | None:
        """The decoded size of a sample, if known beforehand."""

    def blocks(self) -> Ranges:
        """Return all ids, in runs that are best read together: a file, a row group or a shard.

        A sampler shuffles these blocks, and never the ids inside one.
        """

    def split(self, start: int, stop: int) -> Iterable[Task]:
        """Cut a range of ids, all in one block, into tasks."""

    def reads(self, task: Task) -> Sequence[Read]:
        """Return the byte ranges that the task needs. This runs for every task: keep it cheap."""

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        """Return the task's rows, from the bytes of its reads. A worker thread or process calls it.

        Every column has one row for each id, and the column `id` holds those ids as int64. A
        column may be a view of `data`. Raise `SampleError` if the data is bad.
        """


class Whole:
    """Mixin for a source that builds a whole batch from a list of ids, such as a graph.

    Its tasks are `IdBatchTask`s and name no reads. Loaders do not cut or join its batches.
    """

    sample_bytes = None

    def split(self, start: int, stop: int) -> Iterable[Task]:
        return (Task(start, stop),)

    def reads(self, task: Task) -> Sequence[Read]:
        return ()


@dataclass(frozen=True)
class Opaque(Whole, ABC):
    """The `Source` of a dataset that reads and collates for itself."""

    length: int | None
    iterable: bool
    thread_safe: bool

    @abstractmethod
    def load(self, ids: Sequence[int], tally: Tally, skip_bad: bool) -> Rows | None:
        """Return one batch of a map-style dataset: `id`, and `data` as the user collates it.

        With `skip_bad`, add bad samples to `tally.skipped`, and return None if none is left.
        """

    def load_in_epoch(
        self, ids: Sequence[int], epoch: int, tally: Tally, skip_bad: bool
    ) -> Rows | None:
        """`load`, for a source whose random draws depend on the epoch. Loaders call this one."""
        return self.load(ids, tally, skip_bad)

    @abstractmethod
    def stream(self, batch_size: int, drop_last: bool) -> Iterator[tuple[Rows, Tally]]:
        """Yield each batch of an iterable dataset, with its stage times. Every id is -1."""

    def refuse_iterable(self, loader: str) -> None:
        if self.iterable:
            raise IncompatibleOptions(
                f"loader={loader} cannot split an iterable dataset. Use loader=torch."
            )

    @property
    def details(self) -> dict[str, str]:
        return {"style": "iterable" if self.iterable else "map"}

    def blocks(self) -> Ranges:
        if self.iterable:
            return Ranges(np.array([0]), np.array([self.length or ENDLESS]))
        ids = np.arange(self.length or 0)
        return Ranges(ids, ids + 1)

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        raise TypeError("An opaque source loads whole batches.")
