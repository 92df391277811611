"""Files of token ids: Megatron's pair, llm.c's, NumPy's, and bare arrays."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dlexp.contracts import Context, Dataset, Source, Store
from dlexp.formats.tokens.listing import index_tokens
from dlexp.index import Index


class Tokens(Dataset):
    window: ClassVar[int] = 0

    seq_len: Annotated[int, Field(ge=1, le=1 << 24)] = 2048
    dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"] | None = None

    def index(self, store: Store) -> Index:
        return index_tokens(store, self.seq_len, self.dtype)

    def open(self, index: Index, context: Context) -> Source:
        from dlexp.formats.tokens.source import TokenSource

        return TokenSource(index, self.seq_len)
