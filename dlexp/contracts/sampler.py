"""What a sampler promises."""

from abc import abstractmethod
from typing import ClassVar, Literal

from dlexp.contracts.base import Part, Ranges


class Sampler(Part):
    tail: Literal["auto", "keep", "drop", "pad"] = "auto"
    shuffles: ClassVar[bool] = True

    def mixing(self, blocks: Ranges) -> int:
        """Among how many decoded samples the loader is to shuffle."""
        return 0

    @abstractmethod
    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        """The blocks in the epoch's order. A pure function; ranks take consecutive shares."""
