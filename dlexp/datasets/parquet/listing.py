"""Index Parquet files: one schema for all, and each row group's rows and byte ranges."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from dlexp.contracts import Store
from dlexp.datasets.parquet.footer import parse, read_footer, spans
from dlexp.datasets.per_file import is_clutter
from dlexp.errors import UsageError
from dlexp.index import Index, pack_keys, pack_versions

_FOOTERS_AT_ONCE = 16


def _is_marker(name: str) -> bool:
    return is_clutter(name) or (name.startswith("_") and "=" not in name)


def _footers(
    store: Store, entries: list[tuple[str, int]], notes: list[str]
) -> Iterator[tuple[str, int, bytes]]:
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        found = list(pool.map(lambda entry: read_footer(store, *entry), entries))
    if others := [key for (key, _), footer in zip(entries, found, strict=True) if not footer]:
        notes.append(
            f"{len(others)} file(s) are not Parquet and are left out, such as {others[0]}."
        )
    return ((*entry, footer) for entry, footer in zip(entries, found, strict=True) if footer)


def _partitions(key: str) -> dict[str, str | None]:
    """What Hive-style folders say about every row of a file."""
    pairs = (folder.split("=", 1) for folder in key.split("/")[:-1] if "=" in folder[1:])
    return {unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}


class _Columns:
    """The chosen columns, widened to fit each file in turn."""

    def __init__(self, chosen: list[str] | None) -> None:
        self._chosen = chosen
        self._first = ""
        self.types: dict[str, Any] = {}
        self.folders: list[dict[str, Any]] = []
        self.with_nulls: set[str] = set()

    def add(self, where: str, schema: Any, folders: dict[str, str | None]) -> None:
        stored_index = (schema.pandas_metadata or {}).get("index_columns", ())
        folders = {name: value for name, value in folders.items() if name not in schema.names}
        there = [*schema.names, *folders]
        names = self._chosen or [name for name in there if name not in stored_index] or there
        if absent := [name for name in names if name not in there]:
            raise UsageError(f"{where} has no column {absent[0]}. It has: {', '.join(there[:50])}.")
        if twice := [name for name in names if there.count(name) > 1]:
            raise UsageError(f"{where} has two columns called {twice[0]}. Set dataset.columns.")
        self._first = self._first or where
        if self.types and (odd := sorted(self.types.keys() ^ set(names))):
            has, lacks = (where, self._first) if odd[0] in names else (self._first, where)
            raise UsageError(
                f"{has} has the column {odd[0]}, and {lacks} does not. "
                "Choose columns that all have with dataset.columns."
            )
        for name in names:
            kind = pa.null() if name in folders else schema.field(name).type
            self._widen(name, kind, where)
        self.folders.append({name: folders[name] for name in names if name in folders})

    def _widen(self, name: str, kind: Any, where: str) -> None:
        if (known := self.types.setdefault(name, kind)) == kind:
            return
        plain = (k.value_type if pa.types.is_dictionary(k) else k for k in (known, kind))
        try:
            both = [pa.schema({name: each}) for each in plain]
            self.types[name] = pa.unify_schemas(both, promote_options="permissive")[0].type
        except pa.ArrowException:
            raise UsageError(
                f"The column {name} is {kind} in {where}, and {known} in the files before it."
            ) from None

    def type_partitions(self) -> None:
        """Whole numbers if all the folders' values are, and text otherwise."""
        for name in {name for folders in self.folders for name in folders}:
            holders = [folders for folders in self.folders if name in folders]
            whole = all(re.fullmatch(r"-?[0-9]{1,18}", f[name] or "0") for f in holders)
            self._widen(name, pa.int64() if whole else pa.string(), "the folders' names")
            for folders in holders:
                if folders[name] is None:
                    self.with_nulls.add(name)
                elif whole:
                    folders[name] = int(folders[name] or 0)


def index_parquet(store: Store, chosen: list[str] | None, max_group_bytes: float) -> Index:
    notes: list[str] = []
    columns = _Columns(chosen)
    keys: list[str] = []
    footers, groups, ranges = [], [], []
    files = decoded = 0
    own = store.file_size()
    entries = [("", own)] if own else sorted(store.list(_is_marker))
    versions = store.versions([key for key, _ in entries])
    for key, size, footer in _footers(store, entries, notes):
        where, files = store.where(key), files + 1
        try:
            file = parse(footer)
            metadata = file.metadata
            # Not the footer's own total, which some writers get wrong.
            numbers = [n for n in range(metadata.num_row_groups) if metadata.row_group(n).num_rows]
            if not numbers:
                continue
            columns.add(where, file.schema_arrow, _partitions(key))
            tops = [path[0] for path in file.reader.column_paths]
            leaves = {leaf for leaf, name in enumerate(tops) if name in columns.types}
            for number in numbers:
                group = metadata.row_group(number)
                chunks = {leaf: group.column(leaf) for leaf in leaves}
                claim = sum(chunk.total_uncompressed_size for chunk in chunks.values())
                claim = max(claim, 8 * group.num_rows)  # its ids, at least
                if claim > max_group_bytes or group.num_rows < 0:
                    raise UsageError(
                        f"Row group {number} of {where} claims {group.num_rows:,} rows and "
                        f"{claim / 1e6:,.0f} MB, over dataset.max_group_mb."
                    )
                columns.with_nulls |= {tops[n] for n, chunk in chunks.items() if _has_nulls(chunk)}
                ranges += spans(metadata, group, leaves, size)
                groups.append((len(keys), number, group.num_rows, len(ranges)))
                decoded += max(claim, 4 * group.num_rows * len(leaves))
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UsageError(f"{where} has a damaged footer: {error}") from None
        keys.append(key)
        footers.append(footer)
    if not groups:
        held = f"its {files} Parquet file(s) have no rows" if files else "it has no Parquet files"
        raise UsageError(f"No samples in {store.where()}: {held}. Check dataset.path.")

    columns.type_partitions()
    table = np.array(groups, np.int64)
    facts = {
        "folders": columns.folders,
        "with_nulls": sorted(columns.with_nulls),
        "row_bytes": -(-decoded // int(table[:, 2].sum())),
    }
    arrays = {
        "groups": table[:, :2],
        "row_offsets": np.cumsum([0, *table[:, 2]]),
        "range_offsets": np.array([0, *table[:, 3]]),
        "ranges": np.array(ranges, np.int64).reshape(-1, 2),
        "footer_bytes": np.frombuffer(b"".join(footers), np.uint8),
        "footer_offsets": np.cumsum([0, *map(len, footers)]),
        "schema": np.frombuffer(pa.schema(columns.types).serialize(), np.uint8),
        "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8),
    }
    arrays |= pack_versions({key: versions[key] for key in keys if key in versions})
    return Index(arrays | pack_keys(keys), notes)


def _has_nulls(chunk: Any) -> bool:
    statistics = chunk.statistics
    return bool(statistics and statistics.has_null_count and statistics.null_count)
