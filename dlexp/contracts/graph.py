"""How a graph dataset and a graph sampler meet."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, field_validator

from dlexp.contracts.base import Allocate, Ranges
from dlexp.contracts.sampler import Sampler, permuted
from dlexp.index import Array


class Csr(NamedTuple):
    """`edges[indptr[v] : indptr[v + 1]]` end in node v. Every id in it is in range."""

    indptr: Array
    edges: Array
    """A row for each: its source, and its position in the user's `edge_index`."""


class Adj(NamedTuple):
    """One hop, as PyG has it. `edge_index` holds positions in `n_id`: sources, then targets."""

    edge_index: Any
    e_id: Any
    size: tuple[int, int]

    def to(self, *arguments: Any, **options: Any) -> "Adj":
        return Adj(*(part.to(*arguments, **options) for part in self[:2]), self.size)  # type: ignore[call-arg]


class Subgraph(NamedTuple):
    n_id: Any
    """The seeds, and then the nodes that each hop found."""
    adjs: list[Adj]
    """The outermost hop first."""
    edges: int
    """How many were drawn."""


class Expander(ABC):
    """An open graph sampler. Thread-safe."""

    details: dict[str, str]

    @abstractmethod
    def expand(self, seeds: Any, stream: int, memory: Allocate) -> Subgraph:
        """`seeds` is an int64 array, or a tensor on the device. `stream` is 32 random bits."""


class GraphSampler(Sampler):
    expands: ClassVar[bool] = True
    permutes: ClassVar[bool] = True

    fanout: Annotated[list[Annotated[int, Field(ge=-1, lt=2**31)]], Field(min_length=1)] = [15, 10]  # noqa: RUF012
    frontier: Literal["all", "new"] = "all"
    shuffle: bool = True

    @field_validator("fanout", mode="before")
    @classmethod
    def _one_hop(cls, value: Any) -> Any:
        return [value] if type(value) is int else value

    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        return permuted(blocks, seed, epoch) if self.shuffle else blocks

    @property
    def on_device(self) -> bool:
        """Whether it samples once the seeds are on the device, and not in the loader."""
        return False

    @abstractmethod
    def open(self, csr: Csr, device: str) -> Expander: ...
