"""PyTorch Geometric's samplers."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Literal

from dlexp.contracts import Bottleneck, Csr, Expander, GraphSampler, Measured
from dlexp.errors import UsageError


class Pyg(GraphSampler):
    api: Literal["loader", "legacy"] = "loader"

    def check(self) -> None:
        if self.api == "legacy" and self.frontier == "new":
            raise UsageError("The older NeighborSampler only has sampler.frontier=all.")
        for name in ("torch_geometric", "pyg_lib" if self.api == "loader" else "torch_sparse"):
            if not find_spec(name):
                raise UsageError(
                    f"sampler=pyg needs {name}, built for your torch. conda-forge has pyg-lib and "
                    "pytorch_sparse, and `make peers` builds an environment with them. "
                    "sampler=neighbor needs neither."
                )

    def suggest_remedies(self, bottleneck: Bottleneck, measured: Measured) -> Iterable[str]:
        return ["sampler=neighbor"] if bottleneck == "decode" else []

    def open(self, csr: Csr, device: str) -> Expander:
        from dlexp.samplers.pyg.adapters import Legacy, Loaders

        if self.api == "legacy":
            return Legacy(csr, self.fanout)
        return Loaders(csr, self.fanout, self.frontier)
