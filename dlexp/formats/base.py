"""What a format promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlexp.contracts import Bytes, Ranges, Read, Task
from dlexp.errors import SampleError
from dlexp.fields.naming import Field
from dlexp.index import Array, Index
from dlexp.tally import Tally

Values = dict[str, Any]
"""For each field's name, its raw value in each sample: a list, or an array of numbers."""
Place = Callable[[int], str]
"""Names a sample's file, and its place in there."""


class Listed(NamedTuple):
    fields: list[Field]
    arrays: dict[str, Array]
    notes: list[str]
    facts: dict[str, Any]
    """Plain data for the container."""


class Container(ABC):
    """An open format. Like a `Source` it does no I/O. Part of a task costs only its share."""

    window = 256
    """The shuffle window that mixes its blocks well, if memory allows."""
    reads_groups = False
    """True if a sample cannot be read without many others."""

    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        self.index, self.facts = index, facts
        self.fields = [Field(name, tuple(sources), kind) for name, sources, kind in facts["fields"]]
        self.details = {"format": facts["format"]}

    @abstractmethod
    def blocks(self) -> Ranges: ...

    def split(self, start: int, stop: int, most: int) -> Iterable[Task]:
        """Cut a part of a block into tasks of at most that many samples."""
        return [Task(at, min(at + most, stop)) for at in range(start, stop, most)]

    @abstractmethod
    def reads(self, task: Task) -> Sequence[Read]: ...

    @abstractmethod
    def values(self, task: Task, data: Sequence[Bytes], epoch: int, tally: Tally) -> Values:
        """Raise `SampleError` if a sample is damaged or lacks a field."""

    def stream(
        self, task: Task, fetch: Callable[[Read], Bytes]
    ) -> Iterator[tuple[Task, list[bytes]]]:
        """Yield the parts of a `Streamed` task, each with its samples' bytes."""
        raise NotImplementedError

    @abstractmethod
    def place(self, sample: int) -> str: ...

    def lacks(self, sample: int, field: Field) -> SampleError:
        return SampleError(
            f"{self.place(sample)} has no field {' or '.join(field.sources)}. Choose fields that "
            "all samples have, or list alternatives: 'dataset.fields.image=jpg;png'."
        )


def runs_within(firsts: Array, length: int) -> Ranges:
    """Cut the ids of each file into runs. `firsts` has each one's first id, and the count."""
    edges = zip(firsts[:-1].tolist(), firsts[1:].tolist(), strict=True)
    starts = np.concatenate([np.arange(first, stop, length) for first, stop in edges])
    return Ranges(starts, np.append(starts[1:], firsts[-1]))
