"""No trainer: batches are taken as fast as they come."""

from dlexp.contracts import Step


class NoStep(Step):
    def open(self) -> None:
        return None
