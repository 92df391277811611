"""`dataset=tokens` reads files of token ids: Megatron's, llm.c's, NumPy's, and bare arrays."""

from typing import Annotated, ClassVar

from pydantic import Field

from dlexp.contracts import Store
from dlexp.datasets.combination import Combination
from dlexp.fields.ready import TOKEN_WINDOWS
from dlexp.fields.token_types import TokenType
from dlexp.formats.tokens.listing import index_tokens
from dlexp.formats.tokens.windows import TokenFiles
from dlexp.index import Index


class Tokens(Combination):
    """The options of `dataset=tokens`."""

    window: ClassVar[int] = 0

    seq_len: Annotated[int, Field(ge=1, le=1 << 24)] = 2048
    dtype: TokenType | None = None
    vocab_size: Annotated[int, Field(ge=1)] | None = None

    def index_options(self) -> str:
        # The vocabulary's size only checks the files, and does not change their index.
        return self.model_dump_json(include={"path", "seq_len", "dtype"})

    def index(self, store: Store) -> Index:
        return index_tokens(store, self.seq_len, self.dtype, self.vocab_size)

    def open_format(self, index: Index) -> TokenFiles:
        return TokenFiles(index, {"fields": [("tokens", ["tokens"], TOKEN_WINDOWS)]})
