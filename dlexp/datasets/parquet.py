"""Rows of Parquet files. Only the chosen columns' bytes are read."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from dlexp.contracts import Context, Dataset, Source, Store
from dlexp.errors import UsageError, require
from dlexp.index import Index


class Parquet(Dataset):
    forms: ClassVar[tuple[str, ...]] = ("tasks", "encoded")
    encoding: ClassVar[str] = "table"
    batch_size: ClassVar[int] = 1024

    columns: Annotated[list[str], Field(min_length=1)] | None = None
    max_group_mb: Annotated[float, Field(gt=0)] = 8000
    stream_group_mb: Annotated[float, Field(gt=0)] | None = 150

    @field_validator("columns", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        """Hydra reads a column called 0 as a number."""
        names = [value] if type(value) in (str, int) else value
        return [str(n) if type(n) is int else n for n in names] if type(names) is list else names

    def check(self) -> None:
        require("parquet", "pyarrow")
        if self.columns and len(set(self.columns)) < len(self.columns):
            raise UsageError("dataset.columns names a column twice.")

    def index(self, store: Store) -> Index:
        from dlexp.formats.parquet.footer import parse
        from dlexp.formats.parquet.listing import index_parquet
        from dlexp.formats.parquet.media import undecoded

        streamed = (self.stream_group_mb or math.inf) * 1e6
        index = index_parquet(store, self.columns, self.max_group_mb * 1e6, streamed)
        footer = index.arrays["footer_bytes"][: index.arrays["footer_offsets"][1]].tobytes()
        index.notes.extend(undecoded(parse(footer).schema_arrow, self.columns))
        return index

    def open(self, index: Index, context: Context) -> Source:
        from dlexp.formats.parquet.source import ParquetSource

        return ParquetSource(index)
