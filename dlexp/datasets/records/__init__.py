"""Samples of named fields. Where their bytes lie and what those mean are independent choices.

A `Container` in `formats` finds each field's raw value, a `Kind` in `kinds` decodes it, and
`RecordSource` connects the two.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from dlexp.contracts import Context, Finish, Port, Source, Store
from dlexp.contracts.text import TEXT, LocalPath, Text
from dlexp.datasets.images import ImageOptions
from dlexp.errors import UsageError
from dlexp.fields.naming import parse_field
from dlexp.fields.token_types import TokenType
from dlexp.index import Index


class Records(ImageOptions):
    format: Literal["auto", "folder", "tar", "parquet", "jsonl"] = "auto"
    fields: Annotated[dict[str, str], Field(min_length=1), TEXT] | None = None
    json_field: Text | None = None
    tokenizer: LocalPath | None = None
    seq_len: Annotated[int, Field(ge=1)] = 2048
    pad_id: int | None = None
    padding_side: Literal["right", "left"] = "right"
    token_dtype: TokenType | None = None
    vocab_size: Annotated[int, Field(ge=1)] | None = None
    sample_rate: Annotated[int, Field(ge=1000, le=768_000)] | None = None
    channels: Annotated[int, Field(ge=1, le=64)] | None = None
    max_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    max_clip_mb: Annotated[float, Field(gt=0)] = 1000
    max_padding_mb: Annotated[float, Field(gt=0)] | None = 2000
    frames: Annotated[int, Field(ge=1, le=4096)] = 16
    frame_stride: Annotated[int, Field(ge=1)] = 1
    max_group_mb: Annotated[float, Field(gt=0)] = 2000
    decode: str | dict[str, Any] | None = None
    collate_fn: str | dict[str, Any] | None = None

    @field_validator("fields", mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Null takes a preset's field out, and YAML reads a column called 0 as a number."""
        if not isinstance(value, dict):
            return value
        return {
            str(k): str(v) if type(v) is int else v for k, v in value.items() if v is not None
        } or None

    def check(self) -> None:
        super().check()
        for name, text in (self.fields or {}).items():
            parse_field(name, text)
        if self.collate_fn and not self.decode:
            raise UsageError("dataset.collate_fn batches what dataset.decode gives. Set that too.")
        for key, named in (("decode", self.decode), ("collate_fn", self.collate_fn)):
            if isinstance(named, dict) and "_target_" not in named:
                raise UsageError(f"Name the function: dataset.{key}._target_=my_module.{key}")

    @property
    def own_code(self) -> str | None:
        if self.decode:
            return "dataset.decode"
        kinds = [parse_field(name, text).kind for name, text in (self.fields or {}).items()]
        own_kind = next((f"the kind {kind}" for kind in kinds if "." in kind), None)
        return super().own_code or own_kind

    def index_options(self) -> str:
        return self.model_dump_json(
            include={"format", "fields", "json_field", "max_file_mb", "max_group_mb"}
        )

    def index(self, store: Store) -> Index:
        from dlexp.formats.choosing import index_records

        return index_records(store, self)

    def open(self, index: Index, context: Context) -> Source:
        from dlexp.datasets.records.source import RecordSource

        return RecordSource(index, self, context)

    def on_device(self, source: Source, port: Port) -> Finish | None:
        from dlexp.datasets.records.source import RecordSource
        from dlexp.fields.images.normalise import Normalise

        assert isinstance(source, RecordSource)
        return Normalise(port.name, source.pictures) if self.normalise == "device" else None
