"""The ranks' torch.distributed process group, and the barrier after a step."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from dlexp.contracts import Place


class GroupAddress(NamedTuple):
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


def join(place: Place, where: GroupAddress, backend: str, from_first: Callable[[Any], Any]) -> None:
    """`from_first` gives every rank the value that rank 0 passed to it."""
    import torch.distributed as dist

    # Supervisors notice a failure first, and know more of its cause.
    timeout = timedelta(seconds=2 * where.timeout_s + 60)
    store: dist.Store
    if where.address is None:
        store = dist.FileStore(where.file, place.world)
    elif place.rank == 0:
        server = dist.TCPStore(where.address, 0, place.world, True, timeout, False)
        from_first(server.port)
        store = server
    else:
        store = dist.TCPStore(where.address, from_first(None), place.world, False, timeout)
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

    def drain(self) -> None:
        """Keep joining the all-reduce until all ranks have finished.

        Ranks with more batches than this one would otherwise block.
        """
        while self(busy=False):
            pass
