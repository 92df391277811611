"""Sample neighbours on a GPU with Triton, drawing the same edges as the CPU sampler does.

The graph may be in GPU memory or in pinned host memory, which Triton kernels can read too.
"""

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


# `scramble` is rebuilt with this module's globals, because Triton looks for `triton.language` in
# them.
_scramble = triton.jit(FunctionType(scramble.__code__, globals()))


# Triton would otherwise recompile the kernel for batches with other sizes or alignments.
@triton.jit(do_not_specialize=["index", "count"])
def take_pairs(table, index, out, count, STEP: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Copy `table[index[i] * STEP]` to `out[0, i]`, and the element after it to `out[1, i]`."""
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
    """Choose FANOUT edges of each target node that has more, by Floyd's sampling algorithm.

    The positions within the node's own edges are written to `picks`, starting at its offset.
    """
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
    """Return the two rows `table[index * step]` and `table[index * step + 1]`."""
    out = index.new_empty((2, count := len(index)))
    if count:
        take_pairs[(triton.cdiv(count, _TILE),)](table, index, out, count, step, _TILE)
    return out


def _relabel(nodes: torch.Tensor, sources: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Append the new nodes among `sources` to `nodes`, in order of first appearance.

    Return the longer list of nodes, and each source's position in it.
    """
    both = torch.cat([nodes, sources])
    places = torch.arange(len(both), device=both.device)
    distinct, which = both.unique(return_inverse=True)
    firsts = distinct.scatter_reduce(0, which, places, "amin", include_self=False)[which]
    listed = (firsts == places) | (places < len(nodes))
    return both[listed], (listed.cumsum(0) - 1)[firsts[len(nodes) :]]


class DeviceExpander(Expander):
    """Samples the neighbourhoods of seed nodes on a GPU.

    Args:
        csr: The graph's in-edges.
        fanout: The number of edges to draw for each node, by hop. -1 takes all.
        frontier: Whether a hop draws for "all" nodes so far, or only for the "new" ones.
        device: The GPU, as torch names it.
        pinned: Whether to keep the graph in pinned host memory instead of on the GPU.
    """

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
        self.expand(degrees.argmax()[None].to(device), 0, page_aligned)  # compile the kernels now

    def _hop(self, targets: torch.Tensor, first: int, fanout: int, stream: int) -> torch.Tensor:
        """Draw one hop's edges. Return rows of source ids, target positions and edge ids."""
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
            # A negative value makes Triton always pass 64 bits. Only the low 32 are used.
            own_stream = hop_stream(stream, hop) - 2**33
            with torch.cuda.device_of(seeds):  # Triton launches on the current GPU
                block = self._hop(nodes[first:], first, fanout, own_stream)
            count, drawn = len(nodes), drawn + block.shape[1]
            nodes, block[0] = _relabel(nodes, block[0])
            if self._only_new:
                first, block = count, (kept := torch.cat([kept, block], 1))
            adjs.append(Adj(block[:2], block[2], (len(nodes), count)))
        return Subgraph(nodes, adjs[::-1], drawn)
