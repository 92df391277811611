"""Refuse the files of Delta, Iceberg and Hudi tables, which still hold the rows that were deleted.

Only a table's log tells which rows are live. The log may lie under `dataset.path`, beside the
files that a pattern chooses, or above a partition that the path names.
"""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice
from typing import NamedTuple

from dlexp.contracts import Store
from dlexp.errors import DlexpError, UsageError
from dlexp.formats.scan import Files


class _Table(NamedTuple):
    name: str
    log_folder: str
    log_file: str
    """A regular expression for the key of a file in the log's folder."""
    reader: str


_TABLES = (
    _Table("a Delta", "_delta_log", ".+", "deltalake.DeltaTable(PATH).to_pyarrow_dataset()"),
    _Table("a Hudi", ".hoodie", ".+", "Spark's or Daft's Hudi reader"),
    _Table(
        "an Iceberg",
        "metadata",
        r"v?\d[^/]*\.metadata\.json(\.gz)?",
        "PyIceberg's table.scan().to_arrow()",
    ),
)
_INNER_NAME = re.compile(r".*=.*|data|[\d-]+|\w\w")
"""The names that writers give to the folders inside a table."""
_MOST_LOG_FILES, _MOST_FOLDERS = 1000, 100


def refuse_listed_logs(files: Files) -> None:
    """Raise `UsageError` if the listing met a table's log. This makes no request."""
    for table in _TABLES:
        log = re.compile(f"(.*/)?{re.escape(table.log_folder)}/{table.log_file}")
        keys = (key for key in files.listed if table.log_folder in key)
        if table.log_folder in files.ignored or any(map(log.fullmatch, keys)):
            raise _refusal(table, files.store.where())


def refuse_tables(files: Files) -> None:
    """Raise `UsageError` if the Parquet files belong to a table, wherever its log lies."""
    refuse_listed_logs(files)
    for folder in dict.fromkeys(_possible_roots(files)):
        for table in _TABLES:
            if _has_log(files.store, folder, table):
                raise _refusal(table, folder)


def _possible_roots(files: Files) -> Iterator[str]:
    """Yield the folders whose logs the listing may have missed.

    On a remote store each costs requests, so the search ends at the first folder that is not
    named like a partition.
    """
    store = files.store
    selection = getattr(store, "selection", None)
    if selection and selection.pattern:
        yield store.where()
        folders = {posixpath.dirname(key) for key in files.sizes} - {""}
        above = {part for own in folders for part in accumulate(own.split("/"), posixpath.join)}
        outermost = sorted(above, key=lambda folder: (folder.count("/"), folder))
        roots = (folder for folder in outermost if "=" not in posixpath.basename(folder))
        yield from map(store.where, islice(roots, _MOST_FOLDERS))
    if local := store.local_path(""):
        for path in (os.path.abspath(local), os.path.realpath(local)):
            while path != (path := os.path.dirname(path)):
                yield path
        return
    parent, _, name = store.where().rstrip("/").rpartition("/")
    is_inner = "" in files.listed or _INNER_NAME.fullmatch(name)
    while is_inner and parent and not parent.endswith(":/"):
        yield parent
        parent, _, name = parent.rpartition("/")
        is_inner = _INNER_NAME.fullmatch(name)


def _has_log(store: Store, folder: str, table: _Table) -> bool:
    path = f"{folder.rstrip('/')}/{table.log_folder}"
    if store.local_path("") and not os.path.isdir(path):
        return False
    with suppress(DlexpError):  # The user may have no permission to look above the data.
        if log := store.open_other(path):
            entries = islice(log.list(lambda name: False), _MOST_LOG_FILES)
            return any(re.fullmatch(table.log_file, key) for key, _ in entries)
    return False


def _refusal(table: _Table, where: str) -> UsageError:
    return UsageError(
        f"{where} holds {table.name} table, whose log dlexp does not read. Its files also have the "
        f"rows that were since removed or replaced. Read the live rows with {table.reader}, and "
        "write them to another folder as plain Parquet, or deliver them with dataset=custom."
    )
