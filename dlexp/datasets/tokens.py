"""Files of token ids: Megatron's pair, llm.c's, NumPy's, and bare arrays."""

from typing import Annotated, ClassVar

from pydantic import Field

from dlexp.contracts import Context, Dataset, Source, Store
from dlexp.fields.token_types import TokenType
from dlexp.formats.tokens.listing import index_tokens
from dlexp.index import Index


class Tokens(Dataset):
    window: ClassVar[int] = 0

    seq_len: Annotated[int, Field(ge=1, le=1 << 24)] = 2048
    dtype: TokenType | None = None
    vocab_size: Annotated[int, Field(ge=1)] | None = None

    def index_options(self) -> str:
        # The vocabulary's size only checks the files, and does not change their index.
        return self.model_dump_json(include={"path", "seq_len", "dtype"})

    def index(self, store: Store) -> Index:
        return index_tokens(store, self.seq_len, self.dtype, self.vocab_size)

    def open(self, index: Index, context: Context) -> Source:
        from dlexp.formats.tokens.source import TokenSource

        return TokenSource(index, self.seq_len)
