"""Find out, in little memory, whether a row group's strings decode to more than a limit.

A dictionary or a shared prefix stores a string once for any number of rows, and no footer tells.
"""

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_BUFFER = 1 << 20
_ROWS = 65_536


def strings_exceed(
    file: Any, metadata: Any, number: int, leaves: Collection[int], limit: float
) -> bool:
    """Return whether the string columns `leaves` of row group `number` exceed `limit` bytes.

    Three checks follow, each more exact and slower than the last: a bound from the footer, a bound
    from the longest dictionary entry, and a count. Ordinary data passes one of the first two.
    """
    group = metadata.row_group(number)
    chunks = {leaf: group.column(leaf) for leaf in leaves}
    most = {
        leaf: chunk.num_values * chunk.total_uncompressed_size
        for leaf, chunk in chunks.items()
        if _has_dictionary(chunk) or _has_prefixes(chunk)
    }
    if sum(most.values()) <= limit:
        return False
    for leaf in most:
        if not _has_prefixes(chunk := chunks[leaf]):
            # Reading one row loads the whole dictionary.
            first = next(_values(file, metadata, number, leaf, 1))
            longest = int(_lengths(first.dictionary).max(initial=0))
            most[leaf] = chunk.num_values * longest + chunk.total_uncompressed_size
    if sum(most.values()) <= limit:
        return False
    total = 0
    for leaf in most:
        rows = _ROWS
        # With prefix encoding, any value may be as long as the whole chunk.
        if _has_prefixes(chunks[leaf]):
            rows = max(min(int(limit * group.num_rows // most[leaf]), _ROWS), 1)
        for values in _values(file, metadata, number, leaf, rows):
            if isinstance(values, pa.DictionaryArray):
                total += int(
                    _lengths(values.dictionary)[values.indices.drop_null().to_numpy()].sum()
                )
            else:
                total += values.nbytes
            if total > limit:
                return True
    return False


def _has_dictionary(chunk: Any) -> bool:
    return any("DICTIONARY" in encoding for encoding in chunk.encodings)


def _has_prefixes(chunk: Any) -> bool:
    return "DELTA_BYTE_ARRAY" in chunk.encodings


def _lengths(strings: Any) -> Any:
    import pyarrow.compute as pc

    return pc.binary_length(strings).fill_null(0).to_numpy().astype("int64")


def _values(file: Any, metadata: Any, number: int, leaf: int, rows: int) -> Iterator[Any]:
    """Yield a leaf column's strings, `rows` rows at a time, flattened from lists and structs.

    They come as dictionary arrays, unless the column is prefix-encoded.
    """
    as_dictionary = [] if _has_prefixes(metadata.row_group(number).column(leaf)) else [leaf]
    reader = pq.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=as_dictionary,
        buffer_size=_BUFFER,
        pre_buffer=False,
    ).reader
    for batch in reader.iter_batches(rows, [number], [leaf], use_threads=False):
        values = batch.column(0)
        while values.type.num_fields or isinstance(values, pa.ExtensionArray):
            if isinstance(values, pa.ExtensionArray):
                values = values.storage
            else:
                values = values.field(0) if isinstance(values, pa.StructArray) else values.values
        yield values
