"""Read a Parquet file's footer, and find its columns' bytes in it."""

import re
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dlexp.contracts import Read, Store
from dlexp.errors import BadFiles, UnsupportedFiles
from dlexp.formats.parquet.files import Unread

MAGIC = b"PAR1"
_TAIL = 65536  # Most footers fit in this many bytes, and so take only one request.
_LONGEST_FOOTER = 500_000_000
_PADDING = 8192  # some writers put metadata between adjacent chunks
_NAMED = re.compile(r"\.(parquet|parq|pq)(\.\w+)?$", re.IGNORECASE)


def read_footer(store: Store, key: str, size: int) -> bytes | None:
    """Return the bytes from a file's Parquet footer to its end.

    Return None for a file of another format, which has neither the name nor the first bytes of a
    Parquet file. Raise `BadFiles` if a Parquet file's footer is missing or damaged.
    """
    tail = bytes(store.read(Read(key, max(size - _TAIL, 0), min(size, _TAIL))))
    if tail.endswith(b"PARE"):
        raise UnsupportedFiles(
            {key: f"{store.where(key)} is encrypted, which dlexp does not support."}
        )
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(MAGIC) or length + len(MAGIC) > size:
        if key and not _NAMED.search(key) and store.read(Read(key, 0, min(size, 4))) != MAGIC:
            return None
        raise BadFiles(
            {key: f"{store.where(key)} has no Parquet footer. It is cut short, or no Parquet."}
        )
    if length > _LONGEST_FOOTER:
        raise BadFiles(
            {key: f"{store.where(key)} has a damaged footer: it claims {length / 1e6:,.0f} MB."}
        )
    if length > len(tail):
        tail = bytes(store.read(Read(key, size - length, length - len(tail)))) + tail
    return tail[-length:]


def parse(footer: bytes) -> Any:
    """Parse a footer into a `ParquetFile` that has the metadata but cannot read any rows."""
    return pq.ParquetFile(pa.BufferReader(MAGIC + footer))


def check_chunks(metadata: Any, groups: list[int], size: int) -> None:
    """Raise an exception if the metadata of a column chunk in these row groups is damaged.

    `RowGroupMetaData.column` would abort the process on such a chunk. Planning a buffered read also
    visits every chunk, but turns C++ exceptions into Python's.
    """
    with suppress(EOFError):
        file = pq.ParquetFile(Unread(size), metadata=metadata, pre_buffer=True)
        next(file.iter_batches(row_groups=groups, use_threads=False), None)


def spans(metadata: Any, group: Any, leaves: set[int], size: int) -> list[tuple[int, int]]:
    """Return the (offset, length) ranges to read for the leaf columns `leaves` of a row group.

    Adjacent column chunks are merged into one range.
    """
    # parquet-mr before 1.2.9 left the dictionary page's header out of a chunk's length, so readers
    # take 100 bytes more.
    old = re.match(r"parquet-mr(?: version (\d+)\.(\d+)\.(\d+))?", metadata.created_by or "")
    slack = 100 if old and tuple(map(int, old.groups("0"))) < (1, 2, 9) else 0
    chunks = enumerate(map(group.column, range(group.num_columns)))
    runs: list[list[int]] = []
    adjacent = False
    for start, length, leaf in sorted((_start(c), c.total_compressed_size, n) for n, c in chunks):
        if leaf in leaves:
            if start < 0 or length < 0 or start + length > size:
                raise ValueError(f"it claims bytes {start} to {start + length}, and has {size}")
            end = min(start + length + slack, size)
            if runs and start <= runs[-1][1] + _PADDING * adjacent:
                runs[-1][1] = max(runs[-1][1], end)
            else:
                runs.append([start, end])
        adjacent = leaf in leaves
    return [(start, end - start) for start, end in runs]


def _start(chunk: Any) -> int:
    data: int = chunk.data_page_offset
    dictionary: int = chunk.dictionary_page_offset or 0
    return dictionary if 0 < dictionary < data else data


# A BYTE_ARRAY value takes at least its 4-byte offset.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


def decoded_bytes(metadata: Any, leaf: int, chunk: Any) -> int:
    """Return a lower bound on a column chunk's decoded size in bytes.

    The stored size is not enough, since run-length and dictionary encodings store a repeated value
    only once.
    """
    if (kind := chunk.physical_type) == "FIXED_LEN_BYTE_ARRAY":
        width = metadata.schema.column(leaf).length
    else:
        width = _WIDTHS.get(kind, 8)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))
