"""Recognise dataset formats that dlexp cannot read, and tell the user what to do instead."""

import re
from collections.abc import Mapping

from dlexp.errors import UsageError
from dlexp.fields.naming import kind_by_extension
from dlexp.formats.compression import without_ending
from dlexp.formats.notes import is_no_data
from dlexp.formats.scan import Files
from dlexp.formats.splits import SPLIT_WORD


def _own(reader: str) -> str:
    return f"Open it with {reader} in a Dataset of your own, and use dataset=custom"


def _convert(reader: str) -> str:
    return f"Convert it to Parquet, with {reader} and pyarrow.parquet.write_table"


_CSV = r"\.[ct]sv$"
_FORMATS = {
    r"\.mds$": ("an MDS shard of Mosaic's Streaming", _own("streaming.StreamingDataset")),
    r"(^|/)chunk-\d+-\d+(\.\w+)?\.bin$": ("a LitData chunk", _own("litdata.StreamingDataset")),
    r"\.lance(/|$)": ("part of a Lance dataset", _convert("lance.dataset(PATH).to_table")),
    r"\.l?mdb$": ("an LMDB database", _own("lmdb.open")),
    r"\.beton$": ("an FFCV file", "Give dlexp the files that it was written from"),
    r"\.rec$": ("an MXNet RecordIO file", _own("mxnet.recordio")),
    r"\.array_?record(-\d+-of-\d+)?$": ("an ArrayRecord file", _own("ArrayRecordDataSource")),
    r"\.zarr/": ("part of a Zarr array", _own("zarr.open")),
    r"\.orc$": ("an ORC table", _convert("pyarrow.orc.read_table")),
    r"\.avro$": ("an Avro file", _own("fastavro.reader")),
    r"\.(sqlite3?|db)$": ("a database file", _own("its driver, such as sqlite3,")),
    r"\.xlsx?$": ("an Excel workbook", "Convert it with pandas.read_excel(PATH).to_parquet"),
    r"\.(zip|7z|rar)$": ("an archive", "Unpack it, and give the folder"),
    _CSV: ("a CSV table", _convert("pyarrow.csv.read_csv")),
}
"""Maps a regular expression for a file's path to its format's name, and advice for the user."""
_PART = re.compile(r"(^|/)part-\d|\d-of-\d")


def refuse_foreign(files: Files, advice: str = "") -> None:
    """Raise `UsageError` if the largest file has an unsupported format, and none is media.

    Args:
        files: The listing.
        advice: A sentence to add, with another way to read the files.

    Example:
        refuse_foreign(Files(store))
    """
    sizes = {key: size for key, size in files.listed.items() if not is_no_data(key)}
    if not sizes:
        return
    where = files.store.where(max(sizes, key=sizes.__getitem__))
    for pattern, (name, way) in _FORMATS.items():
        if not re.search(pattern, without_ending(where), re.IGNORECASE):
            continue
        if _has_media(sizes) or (pattern == _CSV and _are_samples(sizes)):
            return
        raise UsageError(f"{where} is {name}, which dlexp does not read. {way}. {advice}".strip())


def _has_media(sizes: Mapping[str, int]) -> bool:
    return any(
        kind_by_extension(key.lower()) in ("image", "audio", "video", "array") for key in sizes
    )


def _are_samples(sizes: Mapping[str, int]) -> bool:
    """Return whether CSV files are one sample each, as recordings are, and not parts of a table."""
    tables = [key for key in sizes if re.search(_CSV, without_ending(key), re.IGNORECASE)]
    names = (key.rpartition("/")[2] for key in tables)
    return len(tables) > 1 and not all(_PART.search(n) or SPLIT_WORD.match(n) for n in names)
