"""The contract of a format: it lists the samples, names their bytes, and cuts out raw values."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from dlexp.contracts import Bytes, Fetch, Ranges, Read, Scope, Task
from dlexp.errors import SampleError, Unsupported, UsageError
from dlexp.fields import Field, Values
from dlexp.formats.scan import Files
from dlexp.index import Array, Index, pack_keys

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_WINDOW_BYTES = 160e6
_USUAL_RUN = 64


@dataclass
class Listed:
    """What a format found when it listed the data. All of it goes into the index.

    Args:
        fields: The fields to deliver, as `dlexp.fields.choose` returns them.
        arrays: Whatever the format needs to find a sample again, as arrays of numbers.
        notes: Sentences for the user, for example about something that was left out.
        facts: Anything else that it needs, as data that JSON can hold.

    Example:
        Listed(choose(options.fields, {"xyz": "array"}, where), pack_counts(counts))
    """

    fields: list[Field]
    arrays: dict[str, Array]
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)


def pack_counts(counts: Mapping[str, int]) -> dict[str, Array]:
    """Return the arrays that number the samples file by file, for `Format.locate`.

    Args:
        counts: The number of samples in each file, by key, as in `pack_counts({"a.bin": 100})`.
    """
    return {"firsts": np.cumsum([0, *counts.values()], dtype=np.int64), **pack_keys(counts)}


class Format(ABC):
    """Finds the raw value of each field of a sample.

    A subclass supplies `list_samples`, `reads` and `values`. Once it has been listed it does no
    I/O, and many threads call it at once. Each process builds its own from the index. The default
    `blocks` and `place` need the arrays of `pack_counts`.
    """

    name: ClassVar[str] = ""
    """The value of `dataset.format` that chooses a built-in format."""
    file_pattern: ClassVar[str] = ""
    """A regular expression that finds the keys of its files, in any case. Empty finds all."""
    magic: ClassVar[bytes] = b""
    """The first bytes of its files, by which they are recognised under any name."""
    companions: ClassVar[tuple[str, ...]] = ()
    """The endings that are added to a file's name to name its index."""

    window = 256
    """The shuffle window, in samples, that mixes its blocks well."""
    sample_bytes = 0
    """The size of a sample's values, if they are delivered as they are and the size is known."""
    divisible = True
    """Whether part of a task costs only its share."""
    reads_groups = False
    """Whether a sample can only be read together with many others."""
    reads_singly = False
    """Whether it accepts tasks of arbitrary ids, as `Source.reads_singly` describes."""
    joins_tasks = True
    """Whether the values of several tasks are worth decoding in one call."""
    stream_parts = 0
    """How many threads can share a `Streamed` task, or 0 if it makes no such tasks."""

    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        self.index, self.facts = index, facts
        self.fields = [Field(name, tuple(sources), kind) for name, sources, kind in facts["fields"]]
        self.details: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.index, self.facts)

    @classmethod
    def claims(cls, files: Files, options: "Records") -> bool:
        """Return whether marker files show this format, so that `auto` need weigh no others."""
        return False

    @classmethod
    def recognises(cls, files: Files, key: str) -> bool:
        """Return whether a file's content is in this format. By default, `magic` decides."""
        return bool(cls.magic) and files.start(key, len(cls.magic)) == cls.magic

    @classmethod
    def suggested_by(cls, files: Files, key: str) -> bool:
        """Return whether `auto` should choose this format, if this is the largest file."""
        return cls.recognises(files, key)

    @classmethod
    def choose_files(cls, files: Files) -> None:
        """Narrow the files to those that `file_pattern` finds, or else to those it `recognises`."""
        pattern = re.compile(cls.file_pattern, re.IGNORECASE)
        if "" in files.sizes or any(map(pattern.search, files.sizes)):
            files.keep(lambda key: pattern.search(key) is not None, cls.companions)
        else:
            files.keep(files.scan(partial(cls.recognises, files)).__getitem__, cls.companions)

    @classmethod
    def list_samples(cls, files: Files, options: "Records") -> Listed:
        """Find the samples in `files.sizes`, for `dataset=records`. This runs once for all ranks.

        Look into the files with `files.scan`, which also guards them against changes.
        """
        raise NotImplementedError(f"{cls.__name__} must define `list_samples`.")

    def completed(self, options: "Records") -> "Format":
        """Return the format with the facts that follow from its index, such as declared features.

        Unlike those of `Listed`, these facts are in no manifest and no state's fingerprint.
        """
        return self

    @abstractmethod
    def reads(self, task: Task) -> Sequence[Read]:
        """Return the byte ranges that hold the task's samples, which all lie in one block."""

    @abstractmethod
    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        """Return the raw values of each of `fields`, from the bytes of the task's reads.

        Raise `SampleError` if a sample is damaged or lacks a field.
        """

    def values_of_all(
        self, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], ids: Array, scope: Scope
    ) -> Values:
        """Return the values of several tasks, whose samples are `ids`, one after another."""
        parts = [self.values(task, own, scope) for task, own in zip(tasks, data, strict=True)]
        for task, part in zip(tasks, parts, strict=True):
            self.check_values(part, range(task.start, task.stop))
        return {name: list(chain.from_iterable(part[name] for part in parts)) for name in parts[0]}

    def check_values(self, values: Values, ids: Sequence[int] | Array) -> None:
        """Refuse a field with more or fewer values than ids, which would shift the rows."""
        for name, column in values.items():
            if len(column) != len(ids):
                raise UsageError(
                    f"{type(self).__name__}.values gave {len(column)} values of {name} for the "
                    f"{len(ids)} samples from {self.place(int(ids[0]))} on. It must give one each."
                )

    def blocks(self) -> Ranges:
        """Return all ids, in runs that are best read together. A sampler shuffles the runs.

        By default, a run is `facts["run"]` neighbours in one file.
        """
        firsts, length = self.index.arrays["firsts"], self.facts.get("run", _USUAL_RUN)
        edges = zip(firsts[:-1].tolist(), firsts[1:].tolist(), strict=True)
        starts = np.concatenate([np.arange(first, stop, length) for first, stop in edges])
        return Ranges(starts, np.append(starts[1:], firsts[-1]))

    def split(self, start: int, stop: int, most: int) -> Iterable[Task]:
        """Cut part of a block into tasks. The kinds ask for at most `most` samples in each."""
        return [Task(at, min(at + most, stop)) for at in range(start, stop, most)]

    def usual_window(self, decoded_bytes: int) -> int | None:
        """Return the largest window that `sampler.window=auto` may mean, for such samples."""
        return min(self.window, int(_WINDOW_BYTES // max(decoded_bytes, 1)))

    def stream(self, task: Task, part: int, parts: int, fetch: Fetch) -> Iterator[tuple[Task, Any]]:
        """Yield the pieces of a `Streamed` task, each with a list of its unparsed records."""
        raise NotImplementedError

    def piece_values(self, piece: Task, records: Any, scope: Scope) -> Values:
        """Return the values of what `stream` yielded, or of a slice of it."""
        return self.values(piece, [b"".join(records)], scope)

    def labels(self) -> Array | None:
        """Return each id's class if the index has it, so that the data need not be read for it."""
        return self.index.arrays.get("label")

    def class_names(self) -> list[str] | None:
        """Return the name of each class by its label, or None if the classes have no names."""
        return self.facts.get("classes") or self.index.classes

    def narrowed(self, field: Field) -> "Format":
        """Return a format of the same samples that reads as little as it can beside one field."""
        return type(self)(self.index, self.facts | {"fields": [field]})

    def file_of(self, sample: int) -> int:
        """Return the number of the sample's file, among those that `pack_counts` was given."""
        return bisect_right(self.index.arrays["firsts"].data, sample) - 1

    def locate(self, sample: int) -> tuple[str, int]:
        """Return the key of the sample's file, and how many samples precede it in that file."""
        file = self.file_of(sample)
        return self.index.key(file), sample - self.index.arrays["firsts"].item(file)

    def place(self, sample: int) -> str:
        """Return the sample's file and its position there, for messages."""
        key, row = self.locate(sample)
        return f"record {row} of {key or 'the file'}"

    def place_of(self, name: str, sample: int) -> str:
        """Return the place of one field of a sample, for messages."""
        return f"{name} of {self.place(sample)}"

    def lacks(self, sample: int, field: Field) -> SampleError:
        """Return the error for a sample that has none of the field's sources."""
        return SampleError(
            f"{self.place(sample)} has no field {' or '.join(field.sources)}. Choose fields that "
            "all samples have, or list alternatives: 'dataset.fields.image=jpg;png'."
        )

    def too_large(self, what: str, size: int) -> Unsupported:
        """Return the error for something that is larger than `facts["largest"]`."""
        limit = self.facts["largest"] / 1e6
        return Unsupported(f"{what} has {size / 1e6:,.1f} MB, over dataset.max_file_mb={limit:g}.")


class Singles(Format):
    """A format in which each sample has files of its own, and is therefore a block and a task."""

    window = 0

    @property
    def count(self) -> int:
        """The number of samples."""
        return len(self.index.arrays["key_offsets"]) - 1

    def check_values(self, values: Values, ids: Sequence[int] | Array) -> None:
        """Refuse a field with more or fewer values than ids, which would shift the rows."""
        for name, column in values.items():
            if len(column) != len(ids):
                raise UsageError(
                    f"{type(self).__name__}.values gave {len(column)} values of {name} for the "
                    f"{len(ids)} samples from {self.place(int(ids[0]))} on. It must give one each."
                )

    def blocks(self) -> Ranges:
        ids = np.arange(self.count, dtype=np.int64)
        return Ranges(ids, ids + 1)

    def split(self, start: int, stop: int, most: int) -> Iterable[Task]:
        return (Task(start, stop),)

    def place(self, sample: int) -> str:
        return self.index.key(sample)
