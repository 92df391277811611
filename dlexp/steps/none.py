"""`step=none` does no work, so batches are taken as fast as the loader delivers them."""

from dlexp.contracts import Port, Step


class NoStep(Step):
    def open(self, port: Port) -> None:
        return None
