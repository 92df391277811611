"""Hugging Face's imagefolder, audiofolder and videofolder, with a metadata file.

Each row of metadata.csv, metadata.jsonl or metadata.parquet is a sample, and names its files. The
index holds the whole table, so an epoch reads only the media. This module imports pyarrow only on
use, because choosing among the formats imports it.
"""

import posixpath
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dlexp.contracts import Bytes, Read, Scope, Task, WholeFile
from dlexp.contracts.storage import is_metadata
from dlexp.errors import SampleError, require
from dlexp.fields import Field, Values
from dlexp.fields.naming import MEDIA_KINDS, kind_by_extension, parse_field
from dlexp.formats.base import Format, Listed, Singles
from dlexp.formats.notes import is_no_data
from dlexp.formats.scan import Files
from dlexp.index import Index

if TYPE_CHECKING:
    from dlexp.datasets.records import Records


def _unmatched_tables(files: Files) -> dict[str, int]:
    """Return the sizes of the metadata files that lie beside or above what a pattern matches."""
    tables: dict[str, int] = getattr(files.store, "unmatched_metadata", {})
    folders = {key[: key.rfind("/") + 1] for key in files.sizes} if tables else set()
    return {
        key: size
        for key, size in sorted(tables.items())
        if any(folder.startswith(key[: key.rfind("/") + 1]) for folder in folders)
    }


def metadata_keys(files: Files) -> list[str]:
    """Return the keys of the metadata files, at any depth.

    Those that a pattern in `dataset.path` does not match count if it matches no other.
    """
    return list(filter(is_metadata, files.sizes)) or list(_unmatched_tables(files))


class Metadata(Singles):
    """The format `metadata`. Each row of the metadata table is a sample that names its files.

    In the index, the table's file names are replaced by positions for `Index.key`.
    """

    name = "metadata"

    @classmethod
    def claims(cls, files: Files, options: "Records") -> bool:
        """Return whether media lie beside a metadata file, and `dataset.fields` names no ending."""
        if not (tables := set(metadata_keys(files))):
            return False
        keys = [key.lower() for key in files.sizes if key not in tables and not is_no_data(key)]
        media = sum(kind_by_extension(key) in MEDIA_KINDS for key in keys)
        if not media or 4 * media < len(keys):
            return False
        if not options.fields:
            return True
        endings = {posixpath.basename(key).partition(".")[2] for key in keys}
        endings |= {key.rpartition(".")[2] for key in keys}
        sources = [s for item in options.fields.items() for s in parse_field(*item).sources]
        return not any(source.lower().lstrip(".") in endings or "*" in source for source in sources)

    @classmethod
    def choose_files(cls, files: Files) -> None:
        """Keep every file, because the metadata's rows decide which are used."""

    @classmethod
    def list_samples(cls, files: Files, options: "Records") -> Listed:
        require("parquet", "pyarrow", "pandas")
        from dlexp.formats.metadata.listing import list_rows

        keys = metadata_keys(files)
        if keys and keys[0] not in files.sizes:
            tables = _unmatched_tables(files)
            files.listed, files.sizes = files.listed | tables, files.sizes | tables
        return list_rows(files, keys, options)

    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        import pyarrow as pa

        from dlexp.formats.parquet.features import raw_values

        super().__init__(index, facts)
        self._raw_values, self._sizes = raw_values, index.arrays["size"]
        table = pa.ipc.open_stream(pa.py_buffer(index.arrays["table"])).read_all()
        self._schema = table.schema
        self._columns = {name: table[name].combine_chunks() for name in table.column_names}
        self._file_fields = [f for f in self.fields if f.sources[0] in facts["file columns"]]

    def completed(self, options: "Records") -> Format:
        from dlexp.formats.parquet.features import declarations, is_list

        facts = declarations(self._schema, self.fields, options)
        for field in self._file_fields:
            holds_lists = is_list(self._columns[field.sources[0]].type)
            facts["declared"][field.name]["list"] = holds_lists
            facts["exif"].append(field.name)
        return Metadata(self.index, self.facts | facts)

    @property
    def count(self) -> int:
        return int(self.index.arrays["table_firsts"][-1])

    def _named_by(self, field: Field, sample: int) -> Any:
        """Return the position of the file that a row names, a list of those, or None."""
        cells = (self._columns[source][sample].as_py() for source in field.sources)
        return next((cell for cell in cells if cell is not None), None)

    def _files_of(self, sample: int) -> list[int]:
        files = []
        for field in self._file_fields:
            named = self._named_by(field, sample)
            files += named if isinstance(named, list) else [named]
        return [file for file in files if file is not None]

    def reads(self, task: Task) -> Sequence[Read]:
        sizes = [(file, self._sizes.item(file)) for file in self._files_of(task.start)]
        largest = self.facts["largest"]
        return [WholeFile(self.index.key(n), 0, size) for n, size in sizes if 0 <= size <= largest]

    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        sample, contents = task.start, iter(data)

        def content(file: int | None) -> Bytes:
            if file is None:
                raise SampleError(f"{self._row(sample)} has an empty file name.")
            if (size := self._sizes.item(file)) < 0:
                key = self.index.key(file)
                raise SampleError(f"{self._row(sample)} names {key}, which is missing.")
            if size > self.facts["largest"]:
                raise self.too_large(self.index.key(file), size)
            return next(contents)

        values: Values = {}
        for field in self.fields:
            if field not in self._file_fields:
                cells = {name: self._columns[name].slice(sample, 1) for name in field.sources}
                values[field.name] = self._raw_values(field, cells, self.facts)
            elif isinstance(named := self._named_by(field, sample), list):
                values[field.name] = [[bytes(content(file)) for file in named]]
            elif named is None and self.facts["declared"][field.name]["list"]:
                values[field.name] = [None]
            else:
                values[field.name] = [content(named)]
        return values

    def _row(self, sample: int) -> str:
        firsts = self.index.arrays["table_firsts"]
        table = int(firsts.searchsorted(sample, "right")) - 1
        return f"sample {sample - firsts.item(table) + 1} of {self.facts['tables'][table]}"

    def place(self, sample: int) -> str:
        return " and ".join(map(self.index.key, self._files_of(sample)[:3])) or self._row(sample)
