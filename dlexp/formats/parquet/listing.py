"""Index Parquet files: one schema for all, and each row group's rows and byte ranges."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dlexp.contracts import Store
from dlexp.errors import BadFiles, SampleError, UsageError
from dlexp.formats.notes import LeftOut, mixed_splits
from dlexp.formats.parquet.columns import Columns, partitions
from dlexp.formats.parquet.footer import check_chunks, decoded_bytes, parse, read_footer, spans
from dlexp.formats.per_file import is_clutter
from dlexp.index import Index, pack_keys, pack_versions

_FOOTERS_AT_ONCE = 16
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}


class _Group(NamedTuple):
    number: int
    rows: int
    size: int
    """The least that its chosen columns decode to."""
    ranges: list[tuple[int, int]]


class _File(NamedTuple):
    key: str
    footer: bytes
    groups: list[_Group]


def _is_marker(name: str) -> bool:
    return is_clutter(name) or (name.startswith("_") and "=" not in name)


def _list(store: Store) -> tuple[list[tuple[str, int]], list[str]]:
    """The files that may be Parquet, and a warning if they are a table format's."""
    if own := store.file_size():
        return [("", own)], []
    tables = set()

    def ignore(name: str) -> bool:
        if name in _TABLE_LOGS:
            tables.add(_TABLE_LOGS[name])
        elif name.endswith(".metadata.json"):
            tables.add("an Iceberg")
        return _is_marker(name)

    entries = sorted(store.list(ignore))
    return entries, [
        f"{store.where()} is {kind} table, whose log dlexp does not read. All its files are read, "
        "with the rows that were since removed or replaced. Export the table to plain Parquet."
        for kind in sorted(tables)
    ]


def _footer(store: Store, entry: tuple[str, int]) -> bytes | SampleError | None:
    try:
        return read_footer(store, *entry)
    except SampleError as error:
        return error


def _groups(where: str, key: str, size: int, footer: bytes, columns: Columns) -> list[_Group]:
    """The row groups that have rows. Their columns are added to `columns`."""
    file = parse(footer)
    metadata = file.metadata
    # Not the footer's own total, which some writers get wrong.
    numbers = [n for n in range(metadata.num_row_groups) if metadata.row_group(n).num_rows]
    if not numbers:
        return []
    check_chunks(metadata, numbers, size)
    columns.add(where, file.schema_arrow, partitions(key))
    tops = [path[0] for path in file.reader.column_paths]
    leaves = {leaf for leaf, name in enumerate(tops) if name in columns.types}
    groups = []
    for number in numbers:
        group = metadata.row_group(number)
        if group.num_rows < 0 or group.num_columns != len(tops):
            raise ValueError(
                f"row group {number} has {group.num_rows} rows and {group.num_columns} columns"
            )
        chunks = {leaf: group.column(leaf) for leaf in leaves}
        columns.with_nulls |= {
            tops[n] for n, chunk in chunks.items() if _has_nulls(metadata, n, chunk)
        }
        claim = sum(decoded_bytes(metadata, *entry) for entry in chunks.items())
        claim = max(claim, 8 * group.num_rows)  # its ids, at least
        groups.append(_Group(number, group.num_rows, claim, spans(metadata, group, leaves, size)))
    return groups


def _has_nulls(metadata: Any, leaf: int, chunk: Any) -> bool:
    if chunk.physical_type != metadata.schema.column(leaf).physical_type:
        raise ValueError(f"{chunk.path_in_schema} has two types")  # pyarrow would abort on it
    statistics = chunk.statistics
    return bool(statistics and statistics.has_null_count and statistics.null_count)


def first_schema(store: Store) -> Any:
    """Return the columns of the first file that can be read, with those of its Hive folders."""
    for key, size in _list(store)[0]:
        with suppress(SampleError, pa.ArrowException, OSError, ValueError):
            if footer := read_footer(store, key, size):
                columns, stored = Columns(None), parse(footer).schema_arrow
                columns.add(store.where(key), stored, partitions(key))
                columns.type_partitions()
                return pa.schema(columns.types, stored.metadata)
    index_parquet(store, None, math.inf)  # it says what is wrong
    raise UsageError(f"No Parquet file in {store.where()} can be read.")


def index_parquet(
    store: Store,
    chosen: list[str] | None,
    max_group_bytes: float,
    stream_group_bytes: float = math.inf,
) -> Index:
    entries, notes = _list(store)
    versions = store.versions([key for key, _ in entries])
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        footers = list(pool.map(partial(_footer, store), entries))
    columns, others = Columns(chosen), LeftOut()
    files: list[_File] = []
    bad: dict[str, str] = {}
    for (key, size), footer in zip(entries, footers, strict=True):
        where = store.where(key)
        if footer is None:
            others.add(key)
        elif isinstance(footer, SampleError):
            bad[key] = str(footer)
        else:
            try:
                files.append(_File(key, footer, _groups(where, key, size, footer, columns)))
            except (pa.ArrowException, OSError, ValueError, LookupError) as error:
                bad[key] = f"{where} has a damaged footer: {str(error).strip().rstrip('.')}."
                continue
            for group in files[-1].groups:
                if group.size > max_group_bytes:
                    bad[key] = (
                        f"Row group {group.number} of {where} claims {group.rows:,} rows and "
                        f"{group.size / 1e6:,.0f} MB, over dataset.max_group_mb."
                    )
    if bad:
        raise BadFiles(bad)
    if not (filled := [file for file in files if file.groups]):
        held = (
            f"its {len(files)} Parquet file(s) have no rows" if files else "it has no Parquet files"
        )
        raise UsageError(f"No samples in {store.where()}: {held}. Check dataset.path.")

    columns.type_partitions()
    keys = [file.key for file in filled]
    notes += others.notes("file(s) are not Parquet") + columns.notes + mixed_splits(keys)
    if large := [
        (file.key, g) for file in filled for g in file.groups if g.size > stream_group_bytes
    ]:
        notes.append(
            f"{len(large):,} row group(s) are over dataset.stream_group_mb, such as one of "
            f"{large[0][1].size / 1e6:,.0f} MB in {large[0][0] or 'the file'}. Each is read in "
            "pieces by threads of the trainer's process, shuffled only within sampler.window, "
            "and never cached."
        )
    arrays = _arrays(filled, columns, max_group_bytes, stream_group_bytes)
    arrays |= pack_versions({key: versions[key] for key in keys if key in versions})
    return Index(arrays | pack_keys(keys), notes)


def _arrays(
    files: list[_File], columns: Columns, max_group_bytes: float, stream_group_bytes: float
) -> dict[str, Any]:
    groups = [group for file in files for group in file.groups]
    facts = {
        "folders": columns.folders,
        "with_nulls": sorted(columns.with_nulls),
        "row_bytes": -(-sum(group.size for group in groups) // sum(group.rows for group in groups)),
        "max_group_bytes": max_group_bytes,
        "stream_group_bytes": stream_group_bytes,
    }
    places = [(at, group.number) for at, file in enumerate(files) for group in file.groups]
    return {
        "groups": np.array(places, np.int64),
        "group_bytes": np.array([group.size for group in groups], np.int64),
        "row_offsets": np.cumsum([0, *(group.rows for group in groups)]),
        "range_offsets": np.cumsum([0, *(len(group.ranges) for group in groups)]),
        "ranges": np.array([span for g in groups for span in g.ranges], np.int64).reshape(-1, 2),
        "footer_bytes": np.frombuffer(b"".join(file.footer for file in files), np.uint8),
        "footer_offsets": np.cumsum([0, *(len(file.footer) for file in files)]),
        "schema": np.frombuffer(pa.schema(columns.types).serialize(), np.uint8),
        "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8),
    }
