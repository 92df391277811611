"""`device=cpu` leaves batches in host memory."""

from collections.abc import Iterator

from dlexp.contracts import Batch, Device, Finish, Place, Port
from dlexp.tally import Tally


class Cpu(Device):
    def open(self, place: Place | None = None) -> Port:
        return HostPort()


class HostPort(Port):
    """The port of `device=cpu`, which copies nothing."""

    def __init__(self) -> None:
        self.name = "cpu"
        self.details = {"device": "cpu"}

    def feed(
        self, batches: Iterator[Batch], tally: Tally, finish: Finish | None = None
    ) -> Iterator[Batch]:
        # report a transfer time of zero, rather than an unknown one
        tally.seconds["transfer"] = 0.0
        return batches if finish is None else _finished(batches, tally, finish)


def _finished(batches: Iterator[Batch], tally: Tally, finish: Finish) -> Iterator[Batch]:
    """Apply the dataset's on-device step to each batch, and time it as `transfer`."""
    for batch in batches:
        tally.start()
        batch = finish(batch, tally)
        tally.lap("transfer")
        yield batch
