"""A pause as long as a published step of a real accelerator."""

from typing import Annotated

from pydantic import Field

from dlexp.contracts import Port
from dlexp.steps.sleep import Pause, Sleep


class Accelerator(Sleep):
    batch_size: Annotated[int, Field(ge=1)]
    """The samples in a step of `ms`. Other batches take their share, so the demand stays."""
    sample_bytes: Annotated[int, Field(ge=1)]
    floor: Annotated[float, Field(gt=0, le=1)]

    def usual_batch_size(self) -> int:
        return self.batch_size

    def open(self, port: Port) -> Pause:
        return Pause(self.ms / 1000, self.batch_size)
