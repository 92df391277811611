"""Where a sample's bytes lie. Each format has a function that lists it, and a `Container`."""

import json
import re
from collections import Counter
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from dlexp.contracts import Read, Store
from dlexp.errors import UsageError, require
from dlexp.formats.base import Container, Listed
from dlexp.formats.notes import LeftOut, is_no_data, mixed_splits
from dlexp.formats.per_file import list_files
from dlexp.index import Index

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_NAMES = {
    "tar": re.compile(r"\.(tar(\.\w+)?|tgz)$", re.IGNORECASE),
    "parquet": re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE),
    "jsonl": re.compile(r"\.((jsonl|ndjson)(\.\w+)?|json\.(gz|zstd?|xz|bz2))$", re.IGNORECASE),
}
_MODULES = {
    "tar": "dlexp.formats.tar.records",
    "folder": "dlexp.formats.folder.members",
    "parquet": "dlexp.formats.parquet.rows",
    "jsonl": "dlexp.formats.jsonl",
}


def _format_of(name: str) -> str:
    return next((format for format, names in _NAMES.items() if names.search(name)), "folder")


def _guess(store: Store, sizes: dict[str, int]) -> str:
    """Return the format that has most of the bytes. Tars count first: their notes lie beside."""
    totals: Counter[str] = Counter()
    for key, size in sizes.items():
        if not is_no_data(key):
            totals[_format_of(store.where(key))] += size + 1
    if list(sizes) == [""] and sizes[""] >= 4 and store.read(Read("", 0, 4)) == b"PAR1":
        return "parquet"
    return "tar" if "tar" in totals else max(totals, key=totals.__getitem__, default="folder")


def index_records(store: Store, options: "Records") -> Index:
    if not (sizes := list_files(store)):
        raise UsageError(f"No files in {store.where()}: it is empty or absent. Check dataset.path.")
    format, notes = _guess(store, sizes) if options.format == "auto" else options.format, []
    if format == "parquet":
        require("parquet", "pyarrow")
    elif format != "folder":
        chosen = {key: sizes[key] for key in sorted(sizes) if _holds(format, key)}
        others = LeftOut(sizes.keys() - chosen.keys())
        if not chosen:
            held = f" It holds other files {others.summary()}." if others.kinds else ""
            raise UsageError(f"No {format} files in {store.where()}.{held} Check dataset.format.")
        sizes, notes = chosen, others.notes(f"file(s) are not {format}") + mixed_splits(chosen)
    listed: Listed = resolve_name(f"{_MODULES[format]}:list_{format}")(store, sizes, options)
    facts = listed.facts | {"format": format, "fields": listed.fields}
    arrays = listed.arrays | {"records": np.frombuffer(json.dumps(facts).encode(), np.uint8)}
    return Index(arrays, notes + listed.notes)


def _holds(format: str, key: str) -> bool:
    return not key or _format_of(key) == format


def open_container(index: Index) -> Container:
    facts: dict[str, Any] = json.loads(index.arrays["records"].tobytes())
    container: Container = resolve_name(f"{_MODULES[facts['format']]}:open_{facts['format']}")(
        index, facts
    )
    return container
