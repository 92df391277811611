"""Use a config's loader in a real training loop."""

import logging
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Self

from dlexp.config.jobs import single
from dlexp.contracts import Batch, Experiment
from dlexp.demo.servers import Servers
from dlexp.errors import DlexpError, UsageError
from dlexp.index import Index
from dlexp.results.cautions import local_server_caution
from dlexp.runner.plan import Plan
from dlexp.runner.rig import Rig
from dlexp.session.data import locate, make_ready
from dlexp.tally import Tally

logger = logging.getLogger("dlexp")


def batches(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    rank: int | None = None,
    world_size: int | None = None,
) -> "Batches":
    """The batches of a config, in this process. Nothing is timed, stored or tracked.

    `rank` and `world_size` default to those of `torch.distributed`, if it is initialised.
    """
    if rank is None and world_size is None:
        place = None
    elif rank is not None and world_size is not None and 0 <= rank < world_size:
        place = (rank, world_size)
    else:
        raise UsageError(
            f"Give both or neither of rank={rank} and world_size={world_size}, rank below it."
        )
    job = single(overrides, config_dir, config_name).jobs[0]
    return Batches(job.sharing(int(os.environ.get("LOCAL_WORLD_SIZE", 1))).experiment, place)


class Batches:
    """Each pass is the next epoch. A batch that the caller keeps is never overwritten."""

    def __init__(self, experiment: Experiment, place: tuple[int, int] | None) -> None:
        servers, scratch = Servers(), Path(tempfile.mkdtemp(prefix="dlexp-"))
        self._release = weakref.finalize(self, _release, servers, scratch, os.getpid())
        try:
            if experiment.dataset.path is None and experiment.dataset.synthetic:
                logger.warning("dataset.path is not set, so these batches are synthetic.")
            site = locate(experiment, servers)
            if site.server:
                logger.warning(local_server_caution(site.server))
            make_ready(_Unshown(), experiment.dataset, site, scratch / "index")
            index = Index.load(scratch / "index")
            for note in index.notes:
                logger.warning(note)
            self._rig = Rig(experiment, site.store, index, experiment.device.open())
        except BaseException:
            self._release()
            raise
        self._place = place
        self._epoch = 0
        self._pass: Generator[Batch, None, None] | None = None
        self._passes = 0
        self._closed = False
        self.skipped: list[tuple[int, str]] = []
        """The ids that `on_error=skip` passed over in the last pass, each with the reason."""

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the next pass, which seeds its order and its random crops."""
        if epoch < 0:
            raise UsageError(f"An epoch cannot be negative: {epoch}.")
        self._epoch = epoch

    def _plan(self) -> Plan:
        rank, world = self._place or _distributed_place()
        return self._rig.plan(self._epoch, rank, world, auto_tail="pad")

    def __len__(self) -> int:
        """This rank's batches per epoch."""
        if self._rig.streams:
            raise TypeError("How many batches an iterable dataset gives is not known beforehand.")
        return -(-self._plan().rows // self._rig.experiment.loader.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        """Start the next epoch, and end the previous pass if it is still open."""
        if self._closed:
            raise UsageError("These batches are closed. Iterate inside the `with` block.")
        self._end_pass()
        tally = Tally()
        self._pass = self._rig.deliver(self._epoch, self._plan(), tally)
        self._epoch += 1
        return self._deliver(self._pass, tally, self._passes)

    def _deliver(
        self, source: Generator[Batch, None, None], tally: Tally, number: int
    ) -> Iterator[Batch]:
        yield from source
        if number != self._passes:  # never let that look like the end of an epoch
            raise DlexpError("This pass was ended by a newer pass, or by closing the batches.")
        self.skipped = sorted(tally.skipped)
        if self.skipped:
            logger.warning("Skipped %d sample(s). First: %s", len(self.skipped), self.skipped[0][1])

    def _end_pass(self) -> None:
        self._passes += 1
        if self._pass is not None:
            self._pass.close()

    def close(self) -> None:
        self._closed = True
        self._end_pass()
        self._rig.close()
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Unshown:
    def __init__(self) -> None:
        self.progress = [0]

    def begin(self, name: str, total: int = 0, waits_for: str = "") -> None:
        self.progress[0] = 0


def _release(servers: Servers, scratch: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        servers.close()
        shutil.rmtree(scratch, ignore_errors=True)


def _distributed_place() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
