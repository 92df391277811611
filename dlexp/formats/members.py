"""What folders and tars share: a field is a file, and its name's ending says which."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dlexp.contracts import Bytes
from dlexp.errors import SampleError, Unsupported
from dlexp.fields import Field, Values, choose
from dlexp.fields.naming import kind_by_extension
from dlexp.formats import compression
from dlexp.formats.base import Format
from dlexp.index import Array, Index

if TYPE_CHECKING:
    from dlexp.datasets.records import Records


class MemberTable:
    """Collects the members of all samples in flat arrays, since there may be very many."""

    def __init__(self) -> None:
        self.endings: dict[str, int] = {}
        self.samples = 0
        self._rows = array("q")

    def add(self, members: Iterable[tuple[str, int, int]]) -> None:
        """Add a sample, from each member's ending, offset and size."""
        for ending, offset, size in members:
            number = self.endings.setdefault(ending, len(self.endings))
            self._rows.extend((self.samples, number, offset, size))
        self.samples += 1

    def select(
        self, options: "Records", where: str
    ) -> tuple[list[Field], dict[str, Array], dict[str, Any]]:
        """Return the fields, the arrays of their members, and the facts that go with those."""
        stored = {name: kind_by_extension(name) for name in sorted(map(str.lower, self.endings))}
        chosen, kinds = _lowered(options.fields), set(stored.values())
        if not chosen and len(self._rows) == 4 * self.samples and len(stored) > len(kinds) == 1:
            chosen = {kinds.pop(): ";".join(stored)}  # such as JPEGs among PNGs
        fields = choose(chosen, stored, where)
        sample, ending, offset, size = np.frombuffer(self._rows, np.int64).reshape(-1, 4).T
        table = np.full((self.samples, len(fields), 3), -1, np.int64)
        for column, field in enumerate(fields):
            for source in reversed(field.sources):
                own = np.isin(ending, [n for e, n in self.endings.items() if e.lower() == source])
                table[sample[own], column] = np.stack([ending[own], offset[own], size[own]], 1)
        largest = (options.max_file_mb or 1e12) * 1e6
        return fields, {"members": table}, {"endings": list(self.endings), "largest": largest}


def _lowered(fields: Mapping[str, str] | None) -> dict[str, str] | None:
    """Endings match in any case, and with or without a dot before them."""
    lowered = {}
    for name, text in (fields or {}).items():
        sources, colon, kind = text.partition(":")
        lowered[name] = ";".join(s.lstrip(".") for s in sources.lower().split(";")) + colon + kind
    return lowered or None


class Members(Format):
    """A format in which each field of a sample is a file, or a member of an archive."""

    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        super().__init__(index, facts)
        first = facts.get("first field", 0)
        self.members = index.arrays["members"][:, first : first + len(self.fields)]
        """For each sample and field: the number of the member's ending, its offset and its size."""

    def narrowed(self, field: Field) -> Format:
        facts = {"fields": [field], "first field": self.fields.index(field)}
        return type(self)(self.index, self.facts | facts)

    def is_read(self, size: int) -> bool:
        return 0 <= size <= self.facts["largest"]

    def gathered(
        self, first: int, members: list[list[list[int]]], found: Sequence[Sequence[Any]]
    ) -> Values:
        """Return the values of samples from `first` on, from their members and those bytes."""
        values: Values = {field.name: [] for field in self.fields}
        for sample, (own, contents) in enumerate(zip(members, found, strict=True), first):
            for field, (ending, _, size), data in zip(self.fields, own, contents, strict=True):
                if size < 0:
                    raise self.lacks(sample, field)
                if not self.is_read(size):
                    raise self._too_large(sample, field)
                if compression.ENDING.search(self.facts["endings"][ending]):
                    data = self._decompressed(data, sample, field)
                values[field.name].append(data)
        return values

    def _too_large(self, sample: int, field: Field) -> SampleError:
        return Unsupported(
            f"{field.name} of {self.place(sample)} is over dataset.max_file_mb. Raise that limit."
        )

    def _decompressed(self, data: Bytes, sample: int, field: Field) -> bytes:
        try:
            return compression.decompressed(data, self.facts["largest"])
        except compression.TooLarge:
            raise self._too_large(sample, field) from None
        except compression.Damaged as error:
            raise SampleError(
                f"Cannot read {field.name} of {self.place(sample)}: {error}."
            ) from None
