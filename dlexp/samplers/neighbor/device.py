"""Sample on a GPU, with the draws of the CPU. Triton also reads pinned host memory."""

from types import FunctionType

import torch
import triton
import triton.language as tl

from dlexp.contracts import Adj, Allocate, Csr, Expander, Subgraph
from dlexp.errors import require_c_compiler
from dlexp.runtime.memory import page_aligned, shared_tensor
from dlexp.samplers.neighbor.host import EVERY, hop_stream
from dlexp.seeding.hashing import scramble

_TILE = 1024


# With this module's globals, among which Triton looks for its language.
_scramble = triton.jit(FunctionType(scramble.__code__, globals()))


@triton.jit(do_not_specialize=["index", "count"])  # or some batch would compile it again
def take_pairs(table, index, out, count, STEP: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """out[:, i] = table[index[i] * STEP] and the element after it."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    at = tl.load(index + i, live, 0) * STEP
    tl.store(out + i, tl.load(table + at, live, 0).to(tl.int64), live)
    tl.store(out + count + i, tl.load(table + at + 1, live, 0).to(tl.int64), live)


@triton.jit(do_not_specialize=["count", "first", "stream"])
def floyd(  # type: ignore[no-untyped-def]
    degrees, offsets, picks, count, first, stream,
    FANOUT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For each target with more than FANOUT edges, which of them it gets."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    degree = tl.load(degrees + i, i < count, 0)
    key = _scramble(_scramble(first + i) ^ stream)
    column = tl.arange(0, WIDTH)[None, :]
    chosen = tl.full((BLOCK, WIDTH), -1, tl.int64)
    for j in range(FANOUT):
        top = degree - FANOUT + j
        drawn = (_scramble(key) * (top + 1)) >> 32
        taken = tl.max((chosen == drawn[:, None]).to(tl.int32), 1) > 0
        chosen = tl.where(column == j, tl.where(taken, top, drawn)[:, None], chosen)
        key += 0x61C88647
    at = tl.load(offsets + i, i < count, 0)[:, None] + column
    tl.store(picks + at, chosen, (degree > FANOUT)[:, None] & (column < FANOUT))


def _pairs(table: torch.Tensor, index: torch.Tensor, step: int) -> torch.Tensor:
    out = index.new_empty((2, count := len(index)))
    if count:
        take_pairs[(triton.cdiv(count, _TILE),)](table, index, out, count, step, _TILE)
    return out


def _relabel(nodes: torch.Tensor, sources: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The nodes with the new ones in order of appearance, and the sources' positions in them."""
    both = torch.cat([nodes, sources])
    places = torch.arange(len(both), device=both.device)
    distinct, which = both.unique(return_inverse=True)
    firsts = distinct.scatter_reduce(0, which, places, "amin", include_self=False)[which]
    listed = (firsts == places) | (places < len(nodes))
    return both[listed], (listed.cumsum(0) - 1)[firsts[len(nodes) :]]


class DeviceExpander(Expander):
    def __init__(
        self, csr: Csr, fanout: list[int], frontier: str, device: str, pinned: bool = False
    ) -> None:
        if device != "cpu":
            require_c_compiler("Sampling on a GPU")
        self.details = {"sampling": "triton"}
        self._indptr, self._edges = (
            shared_tensor(part).pin_memory() if pinned else shared_tensor(part).to(device)
            for part in csr
        )
        degrees = shared_tensor(csr.indptr).diff()
        most = int(degrees.max())
        self._fanout = [EVERY if count < 0 or count >= most else count for count in fanout]
        self._only_new = frontier == "new"
        self.expand(degrees.argmax()[None].to(device), 0, page_aligned)  # compiles

    def _hop(self, targets: torch.Tensor, first: int, fanout: int, stream: int) -> torch.Tensor:
        starts, stops = _pairs(self._indptr, targets, 1)
        degrees = stops - starts
        counts = degrees.clamp(max=fanout)
        offsets, owners = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
        picks = torch.arange(len(owners), device=owners.device) - offsets[owners]
        if fanout != EVERY and len(picks):
            width = triton.next_power_of_2(fanout)
            block = max(_TILE // width, 1)
            launch = floyd[(triton.cdiv(len(targets), block),)]
            launch(degrees, offsets, picks, len(targets), first, stream, fanout, width, block)
        sources, e_id = _pairs(self._edges, picks + starts[owners], 2)
        return torch.stack([sources, owners + first, e_id])

    def expand(self, seeds: torch.Tensor, stream: int, memory: Allocate) -> Subgraph:
        nodes, first, drawn, adjs, kept = seeds, 0, 0, [], seeds.new_empty((3, 0))
        for hop, fanout in enumerate(self._fanout):
            # Negative, so that Triton always takes it for 64 bits. Only the low 32 count.
            own_stream = hop_stream(stream, hop) - 2**33
            with torch.cuda.device_of(seeds):  # Triton launches on the current GPU
                block = self._hop(nodes[first:], first, fanout, own_stream)
            count, drawn = len(nodes), drawn + block.shape[1]
            nodes, block[0] = _relabel(nodes, block[0])
            if self._only_new:
                first, block = count, (kept := torch.cat([kept, block], 1))
            adjs.append(Adj(block[:2], block[2], (len(nodes), count)))
        return Subgraph(nodes, adjs[::-1], drawn)
