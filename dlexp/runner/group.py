"""The ranks' torch.distributed process group, and the barrier after a step."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from dlexp.contracts import Place


class Meeting(NamedTuple):
    """Where ranks find each other: at a file on one node, and else at the first node."""

    file: str
    address: str | None
    timeout_s: float


@contextmanager
def _silenced() -> Iterator[None]:
    """Gloo prints a line for each rank of each group, and has no option against that."""
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def join(place: Place, meeting: Meeting, backend: str, from_first: Callable[[Any], Any]) -> None:
    """`from_first` gives every rank the value that rank 0 passed to it."""
    import torch.distributed as dist

    # Supervisors notice a failure first, and know more of its cause.
    timeout = timedelta(seconds=2 * meeting.timeout_s + 60)
    store: dist.Store
    if meeting.address is None:
        store = dist.FileStore(meeting.file, place.world)
    elif place.rank == 0:
        server = dist.TCPStore(meeting.address, 0, place.world, True, timeout, False)
        from_first(server.port)
        store = server
    else:
        store = dist.TCPStore(meeting.address, from_first(None), place.world, False, timeout)
    with _silenced():
        dist.init_process_group(
            backend, store=store, rank=place.rank, world_size=place.world, timeout=timeout
        )


class Barrier:
    """Ranks may have different numbers of batches, so each says whether it still has any."""

    def __init__(self) -> None:
        import torch

        self._busy = torch.zeros(1, dtype=torch.int32)
        self._all_reduce = torch.distributed.all_reduce
        # A group of its own, so that it cannot be paired with a collective of the user's step.
        with _silenced():
            self._group = torch.distributed.new_group(backend="gloo")

    def __call__(self, busy: bool = True) -> bool:
        """Wait for all ranks, and return whether any is busy."""
        self._all_reduce(self._busy.fill_(busy), group=self._group)
        return bool(self._busy)

    def finish(self) -> None:
        """Keep the other ranks company until they are done too."""
        while self(busy=False):
            pass


def through_agent(link: object, key: str, port: int | None, timeout_s: float) -> int:
    """Publish a port in the store of torchrun's agent, or with None, wait for it there."""
    import torch.distributed as dist

    address, theirs = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, theirs, timeout=timedelta(seconds=timeout_s))
    if port is not None:
        store.set(key, str(port))
    return int(store.get(key))
