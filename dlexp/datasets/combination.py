"""The base class of the datasets that are made of a format and fields."""

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from dlexp.contracts import Context, Dataset, EncodedImages, EncodedTable
from dlexp.errors import IncompatibleOptions
from dlexp.fields.base import Kind, Setting
from dlexp.fields.making import make_kinds
from dlexp.formats import Format
from dlexp.index import Index

if TYPE_CHECKING:
    from dlexp.datasets.source import FieldSource


class Combination(Dataset):
    """A subclass lists its data in `index`, and opens the `Format` that reads such an index.

    Stored training states hold a hash of the index's arrays, and manifests hold the arrays
    themselves. That is why each named dataset keeps a layout of its own.
    """

    @abstractmethod
    def open_format(self, index: Index) -> Format:
        """Return the format, which also names the fields and their kinds."""

    def open_kinds(self, setting: Setting) -> list[Kind]:
        """Return the kinds that decode all the fields of the setting."""
        return make_kinds(setting)

    def encoded(self, source: "FieldSource") -> EncodedImages | EncodedTable:
        """Describe the data to a loader that reads for itself, if `forms` has `encoded`."""
        raise IncompatibleOptions("This loader reads for itself, and does not know this dataset.")

    def open(self, index: Index, context: Context) -> "FieldSource":
        from dlexp.datasets.source import FieldSource  # It imports torch.

        format = self.open_format(index)
        if format.reads_groups and getattr(context.sampler, "repeats", False):
            raise IncompatibleOptions(
                "This sampler draws single samples, and each would take a whole row group, chunk "
                "or compressed file to read. Use sampler=shuffle."
            )
        setting = Setting(
            fields=tuple(format.fields),
            options=cast(Any, self),
            context=replace(context, sampler=None),  # Kinds travel to workers, and need none.
            place=format.place,
            place_of=format.place_of,
            facts=format.facts,
        )
        return FieldSource(format, self.open_kinds(setting), self.encoded)
