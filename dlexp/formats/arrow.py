"""Arrow files, as Hugging Face's `save_to_disk` writes them. A record batch is read at a time.

pyarrow reads a batch's body along with its header, so listing parses the headers itself. They are
FlatBuffers, defined in Arrow's Message.fbs. This module imports pyarrow only on use.
"""

import json
import posixpath
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlexp.contracts import Bytes, Ranges, Read, Scope, SharedRead, Task
from dlexp.errors import DlexpError, SampleError, Unsupported, UsageError, require
from dlexp.fields import Values, choose
from dlexp.formats.base import Format, Listed, pack_counts
from dlexp.formats.notes import LeftOut
from dlexp.formats.scan import Files
from dlexp.index import Array, Index

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
_MESSAGE_START, _FILE_START = b"\xff\xff\xff\xff", b"ARROW1\0\0"
_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3
_CONVERT = "Write it as Parquet, with pyarrow.parquet.write_table"


class _Batch(NamedTuple):
    offset: int
    length: int
    rows: int


class _Layout(NamedTuple):
    """The schema and the record batches of one Arrow file, as its message headers give them."""

    schema: bytes
    batches: list[_Batch]
    nulls: set[int]
    """The numbers of the Arrow arrays that have a null, counted depth first through all columns."""


class _FlatTable:
    """Reads one table of a FlatBuffer. `position` is where the offset to that table is stored."""

    def __init__(self, data: bytes, position: int) -> None:
        self._data, self._start = data, position + struct.unpack_from("<I", data, position)[0]

    def position(self, slot: int) -> int:
        """Return where a field's value lies, or 0 if the table lacks the field."""
        slots = self._start - struct.unpack_from("<i", self._data, self._start)[0]
        if 4 + 2 * slot >= struct.unpack_from("<H", self._data, slots)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self._data, slots + 4 + 2 * slot)[0]
        return offset and self._start + offset

    def number(self, slot: int, code: str) -> int:
        at = self.position(slot)
        return at and int(struct.unpack_from(code, self._data, at)[0])

    def pairs(self, slot: int) -> list[tuple[int, int]]:
        """Return a field that is a vector of structs with two int64 each."""
        if not (at := self.position(slot)):
            return []
        at += struct.unpack_from("<I", self._data, at)[0]
        (count,) = struct.unpack_from("<I", self._data, at)
        return list(struct.iter_unpack("<qq", self._data[at + 4 : at + 4 + 16 * count]))


def _messages(file: IO[bytes], size: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield each message's offset, its whole length, and its header."""
    at = len(_FILE_START) if file.read(len(_FILE_START)) == _FILE_START else 0
    while at < size:
        file.seek(at)
        mark, header_length = struct.unpack("<4sI", file.read(8))
        if mark != _MESSAGE_START:
            raise ValueError(f"no Arrow message starts at byte {at:,}")
        if not header_length:
            return
        header = file.read(min(header_length, size - at))
        body_length = _FlatTable(header, 0).number(3, "<Q")
        if at + (length := 8 + header_length + body_length) > size:
            raise ValueError(f"it is cut short, inside the message at byte {at:,}")
        yield at, length, header
        at += length


def _layout(files: Files, max_group_mb: float, key: str) -> _Layout:
    where, schema, batches, nulls = files.store.where(key), b"", [], set[int]()
    try:
        for offset, length, header in _messages(files.open(key, sparsely=True), files.sizes[key]):
            message = _FlatTable(header, 0)
            content, sort = _FlatTable(header, message.position(2)), message.number(1, "<B")
            if sort == _SCHEMA:
                schema = _MESSAGE_START + struct.pack("<I", len(header)) + header
            elif sort == _DICTIONARY:
                raise Unsupported(f"{where} has dictionary-encoded columns. {_CONVERT}.")
            elif sort == _RECORD_BATCH and (rows := content.number(0, "<Q")):
                if content.position(3):
                    raise Unsupported(f"{where} is compressed, as Feather files are. {_CONVERT}.")
                if (size := max(length, 8 * rows) / 1e6) > max_group_mb:
                    raise Unsupported(
                        f"{where} has a record batch of {size:,.0f} MB, over dataset.max_group_mb."
                    )
                batches.append(_Batch(offset, length, rows))
                nulls |= {n for n, (_, count) in enumerate(content.pairs(1)) if count}
    except struct.error:
        raise ValueError("it is cut short, or an Arrow header in it is damaged") from None
    try:
        _parsed_schema(schema)
    except Exception as error:  # pyarrow's errors have no narrower common base class.
        raise ValueError(f"it has no valid Arrow schema ({error})") from None
    return _Layout(schema, batches, nulls)


def _parsed_schema(message: Any) -> Any:
    import pyarrow as pa

    return pa.ipc.read_schema(pa.py_buffer(message))


def _array_count(stored: Any) -> int:
    """Return the number of arrays that hold a column of this type: its own and its children's."""
    stored = getattr(stored, "storage_type", stored)
    return 1 + sum(_array_count(stored.field(n).type) for n in range(stored.num_fields))


def _read_json(files: Files, key: str, name: str, inner: str | None = None) -> list[str]:
    """Return the list under `name` in a JSON file. With `inner`, take that key of each item."""
    try:
        items = json.load(files.open(key)).get(name) or []
        return [str(item[inner] if inner else item) for item in items]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UsageError(f"{files.store.where(key)} is damaged: {error}.") from None


def _named(files: Files, name: str) -> list[str]:
    return [key for key in files.listed if key.endswith(name) and posixpath.basename(key) == name]


def _saved_keys(files: Files) -> list[str]:
    """Return the data files that the state.json files name, in their order."""
    for key in _named(files, _SPLITS):
        splits = _read_json(files, key, "splits") or ["train"]
        split = "train" if "train" in splits else splits[0]
        raise UsageError(
            f"{files.store.where(posixpath.dirname(key))} is a DatasetDict, with the splits "
            f"{', '.join(splits)}. Choose one, as in "
            f"dataset.path={files.store.where(key.removesuffix(_SPLITS) + split)}"
        )
    keys = []
    for state in _named(files, _STATE):
        where = files.store.where(state)
        if _read_json(files, state, "_indices_data_files", "filename"):
            raise UsageError(f"{where} selects rows by indices. Load it, and save it again.")
        for name in _read_json(files, state, "_data_files", "filename"):
            keys.append(state.removesuffix(_STATE) + name)
            if keys[-1] not in files.listed:
                raise UsageError(f"{where} names {name}, which is missing.")
    return keys


def _stale_keys(files: Files) -> set[str]:
    """Return the files that no state.json names, such as the shards of an earlier save."""
    if saved := _saved_keys(files):
        return files.sizes.keys() - set(saved)
    stale: set[str] = set()
    selection = getattr(files.store, "selection", None)
    if selection and selection.pattern:
        for folder in sorted({posixpath.dirname(key) for key in files.sizes}):
            own = {key for key in files.sizes if posixpath.dirname(key) == folder}
            named = {posixpath.join(folder, name) for name in _in_unlisted_state(files, folder)}
            if own & named:  # Otherwise the pattern asks for other files on purpose.
                stale |= own - named
    return stale


def _in_unlisted_state(files: Files, folder: str) -> list[str]:
    """Return the data files that a folder's state.json names, if a pattern has passed it over."""
    with suppress(DlexpError):  # The file may be forbidden, or be another tool's.
        store = files.store.open_other(files.store.where(posixpath.join(folder, _STATE)))
        if store and store.file_size():
            return _read_json(Files(store), "", "_data_files", "filename")
    return []


class Arrow(Format):
    """The format `arrow`. Each row is a sample, and a process reads each record batch once."""

    name = "arrow"
    file_pattern = r"\.arrow$"
    magic = _FILE_START
    reads_groups = True

    @classmethod
    def claims(cls, files: Files, options: "Records") -> bool:
        """Go by the marker files of `save_to_disk`, since its JSON can outweigh its data."""
        is_saved = _named(files, _STATE) and _named(files, _INFO)
        return bool(is_saved) and any(key.endswith(".arrow") for key in files.sizes)

    @classmethod
    def choose_files(cls, files: Files) -> None:
        """Keep the Arrow files. Those that a state.json names come first, in its order."""
        saved, about = _saved_keys(files), {*_named(files, _STATE), *_named(files, _INFO)}
        files.sizes = {key: size for key, size in files.sizes.items() if key not in about}
        if saved:
            files.keep({*saved, *(k for k in files.sizes if k.endswith(".arrow"))}.__contains__)
            files.sizes = {k: files.sizes[k] for k in saved if k in files.sizes} | files.sizes
        else:
            super().choose_files(files)

    @classmethod
    def is_sibling(cls, files: Files, key: str, named: str) -> bool:
        return cls.recognises(files, key)

    @classmethod
    def list_samples(cls, files: Files, options: "Records") -> Listed:
        require("parquet", "pyarrow")
        from dlexp.formats.parquet.class_names import ClassNames
        from dlexp.formats.parquet.features import nested_media_notes, usual_kinds

        files.forget(stale := _stale_keys(files))
        layouts = files.scan(partial(_layout, files, options.max_group_mb))
        (first_key, first), *others = layouts.items()
        schema, where = _parsed_schema(first.schema), files.store.where
        for key, layout in others:
            if not _parsed_schema(layout.schema).equals(schema):
                raise UsageError(
                    f"{where(key)} has other columns or types than {where(first_key)}. Choose "
                    "files of one dataset, with a folder or a pattern in dataset.path."
                )
        if len(set(schema.names)) < len(schema):
            raise UsageError(f"{where(first_key)} has two columns of one name.")
        stored, start = usual_kinds(schema), 0
        nulls = set[int]().union(*(layout.nulls for layout in layouts.values()))
        for column in schema:
            arrays = range(start, start := start + _array_count(column.type))
            if stored[column.name] in ("number", "array") and nulls.intersection(arrays):
                stored[column.name] = "json"  # A tensor cannot hold a null.
        fields = choose(options.fields, stored, where())
        batches = [batch for layout in layouts.values() for batch in layout.batches]
        counts = {key: sum(batch.rows for batch in own.batches) for key, own in layouts.items()}
        found: dict[str, Array] = {
            "spans": np.array([batch[:2] for batch in batches], np.int64).reshape(-1, 2),
            "row_offsets": np.cumsum([0, *(batch.rows for batch in batches)], dtype=np.int64),
            "schema": np.frombuffer(first.schema, np.uint8),
        }
        class_names, columns = ClassNames(), {s for field in fields for s in field.sources}
        for key, layout in layouts.items():
            if layout.batches:
                class_names.add(where(key), _parsed_schema(layout.schema), columns)
        notes = nested_media_notes(schema, fields) + class_names.doubts
        notes += LeftOut(stale).notes("file(s) are not named by state.json")
        return Listed(fields, found | pack_counts(counts), notes)

    def __init__(self, index: Index, facts: dict[str, Any]) -> None:
        super().__init__(index, facts)
        self._schema = _parsed_schema(index.arrays["schema"])
        self._edges, self._spans = index.arrays["row_offsets"], index.arrays["spans"]
        self._columns = list(dict.fromkeys(s for field in self.fields for s in field.sources))
        self.sample_bytes = max(int(self._spans[:, 1].sum() // self._edges[-1]), 1)
        self.window = int(np.clip(8 * np.diff(self._edges).max(), 256, 65_536))
        self.details["read by"] = "record batch"

    def completed(self, options: "Records") -> Format:
        from dlexp.formats.parquet.features import declarations

        return Arrow(self.index, self.facts | declarations(self._schema, self.fields, options))

    def blocks(self) -> Ranges:
        return Ranges(self._edges[:-1], self._edges[1:])

    def _batch_of(self, sample: int) -> int:
        return bisect_right(self._edges.data, sample) - 1

    def reads(self, task: Task) -> Sequence[Read]:
        key, _ = self.locate(task.start)
        return [SharedRead(key, *self._spans[self._batch_of(task.start)].tolist())]

    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        import pyarrow as pa

        from dlexp.formats.parquet.features import raw_values

        first = self._edges.item(self._batch_of(task.start))
        try:
            batch = pa.ipc.read_record_batch(pa.py_buffer(data[0]), self._schema)
            batch = batch.select(self._columns)
            batch.validate()
            rows = batch.slice(task.start - first, task.stop - task.start)
            rows.validate(full=True)  # pyarrow would follow a damaged offset out of the buffer.
            if len(rows) != task.stop - task.start:
                raise ValueError("its record batch has fewer rows than were listed")
            return {field.name: raw_values(field, rows, self.facts) for field in self.fields}
        except (pa.ArrowException, OSError, ValueError) as error:
            raise SampleError(f"Cannot read {self.place(task.start)}: {error}.") from None

    def place(self, sample: int) -> str:
        key, row = self.locate(sample)
        return f"row {row} of {key or 'the file'}"
