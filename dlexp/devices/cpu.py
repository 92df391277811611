"""Batches stay in host memory."""

from collections.abc import Iterator

from dlexp.contracts import Batch, Device, Finish, Place, Port
from dlexp.tally import Tally


class Cpu(Device):
    def open(self, place: Place | None = None) -> Port:
        return HostPort()


class HostPort(Port):
    def __init__(self) -> None:
        self.name = "cpu"
        self.details = {"device": "cpu"}

    def feed(
        self, batches: Iterator[Batch], tally: Tally, finish: Finish | None = None
    ) -> Iterator[Batch]:
        tally.seconds["transfer"] = 0.0  # known to be nothing, which is not the same as unknown
        return batches if finish is None else _finished(batches, tally, finish)


def _finished(batches: Iterator[Batch], tally: Tally, finish: Finish) -> Iterator[Batch]:
    for batch in batches:
        tally.start()
        batch = finish(batch, tally)
        tally.lap("transfer")
        yield batch
