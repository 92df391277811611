"""Read a media column of Parquet page by page, and not a row group of 100 MB at a time.

That works where the column is stored as Hugging Face's writer does: uncompressed and PLAIN, with
no nulls, and with an offset index.
"""

from typing import Any

from dlexp.contracts import Bytes, Read, Store
from dlexp.formats.parquet.thrift import parse_struct

_LARGEST_MEAN_PAGE = 16 << 20
_DATA_PAGE, _DATA_PAGE_V2, _PLAIN = 0, 3, 0


def leaf_of(file: Any, column: str) -> int | None:
    """Return the number of the leaf column with the bytes, or None unless a row has one value."""
    for leaf, path in enumerate(file.reader.column_paths):
        described = file.schema.column(leaf)
        if path in ([column], [column, "bytes"]) and not described.max_repetition_level:
            return leaf if described.physical_type == "BYTE_ARRAY" else None
    return None


def find_pages(
    store: Store, key: str, footer: bytes, file: Any, leaf: int
) -> list[list[int]] | None:
    """Return each page's first row in the file, its byte offset and its length.

    Return None if the column cannot be read by page, or if its pages are too large to gain by it.
    """
    pages: list[list[int]] = []
    first = 0
    for number, described in enumerate(parse_struct(footer)[0][4]):
        group = file.metadata.row_group(number)
        if not group.num_rows:
            continue
        chunk, place = group.column(leaf), described[1][leaf]
        statistics = chunk.statistics
        has_no_nulls = (
            statistics is not None and statistics.has_null_count and not statistics.null_count
        )
        is_plain = chunk.compression == "UNCOMPRESSED" and {*chunk.encodings} <= {"PLAIN", "RLE"}
        if not (has_no_nulls and is_plain and 4 in place and 5 in place):
            return None
        listed = parse_struct(store.read(Read(key, place[4], place[5])))[0][1]
        rows = [page[3] for page in listed]
        if rows[0] or rows != sorted(set(rows)) or rows[-1] >= group.num_rows:
            raise ValueError(f"the pages of row group {number} are out of order")
        if not all(0 < page[2] <= chunk.total_compressed_size and page[1] > 0 for page in listed):
            raise ValueError(f"a page of row group {number} lies outside it")
        if chunk.total_compressed_size > _LARGEST_MEAN_PAGE * len(listed):
            return None
        pages += [[first + page[3], page[1], page[2]] for page in listed]
        first += group.num_rows
    return pages


def values_in(data: Bytes, has_levels: bool) -> list[memoryview]:
    """Return the values of consecutive pages. Raise `ValueError` if they are damaged."""
    view, at, values = memoryview(data), 0, []
    while at < len(view):
        header, at = parse_struct(view, at)
        try:
            end = at + header[3]
            if header[1] == _DATA_PAGE and header[5][2] == _PLAIN:
                count = header[5][1]
                at += 4 + int.from_bytes(view[at : at + 4], "little") if has_levels else 0
            elif header[1] == _DATA_PAGE_V2 and header[8][4] == _PLAIN:
                count, at = header[8][1], at + header[8][5] + header[8][6]
            else:
                raise ValueError("a page is of another kind than its column")
            if not 0 < 4 * count <= end - at <= len(view) - at:
                raise ValueError("a page claims more than it holds")
        except (KeyError, TypeError):
            raise ValueError("a page's header is damaged") from None
        for _ in range(count):
            start = at + 4
            at = start + int.from_bytes(view[at:start], "little")
            values.append(view[start:at])
        if at != end:
            raise ValueError("a page's values do not fill it")
    return values
