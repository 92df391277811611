"""What a field's raw value means. A kind is a subclass of `Kind`, here or in a user's module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dlexp.contracts import Batch, Context, Rows, Scope
from dlexp.errors import SampleError, Unsupported
from dlexp.index import Array
from dlexp.seeding import derive, drawing
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.records import Records


@dataclass(frozen=True)
class Setting:
    """What a kind is made with."""

    name: str
    """The field's, in a batch."""
    options: "Records"
    context: Context
    place: Callable[[int], str]
    """Names a sample's file, and its place in there."""
    facts: dict[str, Any]
    """What the format found out."""
    sources: tuple[str, ...] = ()
    """The names under which the field is stored."""


class Kind:
    """Decodes one field. Many threads call it at once, and each worker process makes its own."""

    task_rows = 1024
    """The most samples that one thread should take at a time."""
    sample_bytes = 0
    """About the decoded size, if that is far above the stored one."""
    size_varies = False
    """Whether `sample_bytes` is a rough guess, so that a few samples are measured at the start."""
    own_code = False

    def __init__(self, setting: Setting) -> None:
        self.setting, self.name = setting, setting.name
        self.sources = setting.sources or (setting.name,)
        self.details: dict[str, str] = {}

    @property
    def is_the_users(self) -> bool:
        return not type(self).__module__.startswith("dlexp.")

    def follow_changes(self) -> None:
        """Look at the user's objects again, before a pass."""

    def decode(self, value: Any) -> Any:
        """Return one sample's value, from a file's bytes or from a table's or a line's value.

        Raise `ValueError` with the reason if it is bad.
        """
        raise NotImplementedError

    def column(self, values: Sequence[Any], ids: Array, scope: Scope) -> Rows:
        """Return the rows of several samples: a list, or an array with a row for each."""
        if not self.is_the_users:
            return {self.name: self.each(self.decode, values, ids)}
        made = []
        for at, sample in enumerate(ids.tolist()):
            with drawing(derive(self.setting.context.seed, scope.epoch, sample)):
                made += self.each(self.decode, [values[at]], ids[at:])
        return {self.name: made}

    def collate(self, batch: Batch, tally: Tally) -> None:
        """Give the batch's column its final form. Without this, a list stays one."""

    def each(self, function: Callable[[Any], Any], values: Sequence[Any], ids: Array) -> list[Any]:
        """Return the function's results. A bad value is named with its file and place."""
        made: list[Any] = []
        try:
            for value in values:
                made.append(function(value))
        except (ValueError, RecursionError, Unsupported) as error:
            raise self.bad(ids.item(len(made)), error) from None
        return made

    def bad(self, sample: int, reason: str | Exception) -> SampleError:
        place = self.setting.place(sample)
        error_type = Unsupported if isinstance(reason, Unsupported) else SampleError
        return error_type(f"Cannot decode {self.name} of {place}: {str(reason).rstrip('.')}.")


def as_bytes(value: Any) -> bytes | memoryview:
    if value is None:
        raise ValueError("it is null, or only a path: dlexp reads no file that a table names")
    if not isinstance(value, bytes | memoryview):
        raise ValueError(f"it is a {type(value).__name__}, and no file's bytes")
    return value


def padded(samples: list[Array], value: float, tally: Tally) -> tuple[Array, Array]:
    """Return the samples as one array, filled up at each axis's end, and each one's last length."""
    shape = np.max([sample.shape for sample in samples], 0)
    whole = np.zeros((len(samples), *shape), samples[0].dtype)  # untouched zeros take no memory
    if value:
        whole.fill(value)
    for row, sample in zip(whole, samples, strict=True):
        row[tuple(map(slice, sample.shape))] = sample
    tally.amounts["padding"] += whole.size - sum(sample.size for sample in samples)
    tally.amounts["padded"] += whole.size
    return whole, np.array([sample.shape[-1] for sample in samples], np.int64)
