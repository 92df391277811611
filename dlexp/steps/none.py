"""No trainer: batches are taken as fast as they come."""

from dlexp.contracts import Port, Step


class NoStep(Step):
    def open(self, port: Port) -> None:
        return None
