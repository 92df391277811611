"""Gather node features on a GPU: hot rows from its memory, and the rest from pinned memory."""

import torch
import triton
import triton.language as tl

from dlexp.contracts import Allocate
from dlexp.errors import require_c_compiler
from dlexp.index import Array
from dlexp.runtime.memory import page_aligned, shared_tensor

_TILE = 2048
_WORDS = {4: torch.int32, 2: torch.int16, 1: torch.int8}


# Triton would otherwise recompile the kernel for batches with other sizes or alignments.
@triton.jit(do_not_specialize=["n_id", "count"])
def gather_rows(  # type: ignore[no-untyped-def]
    n_id, slots, hot, cold, out, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Copy each node's row to `out`: from `hot` if it has a slot there, and else from `cold`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    node = tl.load(n_id + row, row < count, 0)[:, None]
    slot = tl.load(slots + row, row < count, 0).to(tl.int64)[:, None]
    live = (row < count)[:, None] & (column < WIDTH)
    near = tl.load(hot + slot * WIDTH + column, live & (slot >= 0), 0)
    far = tl.load(cold + node * WIDTH + column, live & (slot < 0), 0)
    tl.store(out + row[:, None] * WIDTH + column, tl.where(slot >= 0, near, far), live)


class HotCold:
    """The gather function of `dataset.features=cached` on a GPU.

    Args:
        x: The features, with a row for each node. A pinned copy is made of all of them.
        hot: The ids of the nodes whose rows are cached on the GPU.
        device: The GPU, as torch names it. "cpu" works only under Triton's interpreter.
    """

    def __init__(self, x: Array, hot: Array, device: str) -> None:
        if device != "cpu":
            require_c_compiler("dataset.features=cached")
        table, ids = shared_tensor(x), shared_tensor(hot)
        self._dtype = table.dtype
        word = next(dtype for size, dtype in _WORDS.items() if x[0].nbytes % size == 0)
        table = table.view(word)
        self._cold = table if device == "cpu" else table.pin_memory()
        self._hot = (table[ids] if len(ids) else table[:1]).to(device)
        slots = torch.full((len(x),), -1, dtype=torch.int32)
        slots[ids] = torch.arange(len(ids), dtype=torch.int32)
        self._slots = slots.to(device)
        # compile the kernel now
        self(torch.zeros(2, dtype=torch.int64, device=device), page_aligned)

    def __call__(self, n_id: torch.Tensor, memory: Allocate) -> tuple[torch.Tensor, int]:
        count, width = len(n_id), self._cold.shape[1]
        slots, out = self._slots[n_id], self._hot.new_empty((count, width))
        columns = min(triton.next_power_of_2(width), 256)
        grid = (triton.cdiv(count, rows := _TILE // columns), triton.cdiv(width, columns))
        with torch.cuda.device_of(out):  # Triton launches on the current GPU
            gather_rows[grid](n_id, slots, self._hot, self._cold, out, count, width, rows, columns)
        return out.view(self._dtype), int((slots >= 0).sum())
