"""What the devices that copy ahead of the step share."""

from collections.abc import Iterable
from typing import Annotated, ClassVar

from pydantic import Field

from dlexp.contracts import Bottleneck, Device, Measured


class Prefetching(Device):
    several: ClassVar[bool] = True

    prefetch: Annotated[int, Field(ge=0, le=64)] = 2

    def suggest_remedies(self, bottleneck: Bottleneck, measured: Measured) -> Iterable[str]:
        if bottleneck == "transfer" and not self.prefetch:
            yield "device.prefetch=2"
