"""Text through a tokenizer, cut at `dataset.seq_len` and padded to the batch's longest."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dlexp.contracts import Batch, Rows, Scope
from dlexp.errors import UsageError, require
from dlexp.fields.base import Kind, Setting, padded
from dlexp.fields.plain import as_text
from dlexp.index import Array
from dlexp.runtime import process_state
from dlexp.tally import Tally


def _load(name: str, seq_len: int) -> Any:
    require("text", "tokenizers")
    # The loader has threads of its own. The library's would hang in a worker that is forked later,
    # and their CPU time would be in no stage.
    process_state.set_variable("TOKENIZERS_PARALLELISM", "false")
    from tokenizers import Tokenizer

    path = os.path.expanduser(name)
    path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
    is_file = path.endswith(".json") or os.path.exists(path)
    try:
        tokenizer = Tokenizer.from_file(path) if is_file else Tokenizer.from_pretrained(name)
        tokenizer.no_padding()
        tokenizer.enable_truncation(seq_len)
    except Exception as error:  # the library raises no narrower kind
        raise UsageError(
            f"Cannot load dataset.tokenizer={name}: {str(error).splitlines()[0].rstrip('.')}. Give "
            "a tokenizer.json, or a model's name on the Hugging Face Hub."
        ) from None
    return tokenizer


class Tokens(Kind):
    """A list of whole numbers counts as tokens already."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        options = setting.options
        self._tokenizer: Any = options.tokenizer and _load(options.tokenizer, options.seq_len)

    def decode(self, value: Any) -> str | Array:
        if isinstance(value, list | np.ndarray):
            ids = np.asarray(value[: self.setting.options.seq_len])
            if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
                raise ValueError("it is no text, and no list of whole numbers")
            return ids.astype(np.int64)
        if not self._tokenizer:
            raise UsageError(
                f"{self.name} is text, and becomes tokens only with dataset.tokenizer."
            )
        text = as_text(value)
        if not text.isascii():
            text.encode()  # JSON can hold half a character, which no tokenizer takes
        return text

    def column(self, values: Sequence[Any], ids: Array, scope: Scope) -> Rows:
        rows = self.each(self.decode, values, ids)
        if texts := [at for at, row in enumerate(rows) if isinstance(row, str)]:
            encoded = self._tokenizer.encode_batch_fast([rows[at] for at in texts])  # no GIL
            for at, encoding in zip(texts, encoded, strict=True):
                rows[at] = np.array(encoding.ids, np.int64)
        return {self.name: rows}

    def collate(self, batch: Batch, tally: Tally) -> None:
        tokens, lengths = padded(batch[self.name], self.setting.options.pad_id, tally)
        tally.amounts["tokens"] += int(lengths.sum())
        batch[self.name], batch[f"{self.name}_length"] = map(torch.from_numpy, (tokens, lengths))
