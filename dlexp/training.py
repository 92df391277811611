"""Use a config's loader in a real training loop."""

import logging
import os
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Self

from dlexp import process_state
from dlexp.config.jobs import single
from dlexp.contracts import Batch, Experiment, Served, Store
from dlexp.errors import DlexpError, StallError, UsageError
from dlexp.index import Index
from dlexp.input.agreement import Agreement, distributed_place, fingerprint
from dlexp.input.location import exists, locate
from dlexp.input.plan import Plan, ids_of
from dlexp.input.preparation import make_ready
from dlexp.input.rank import Opening, RankInput
from dlexp.input.warnings import iterable_warning, local_server_warning, refill_warning
from dlexp.scratch import Scratch
from dlexp.secrets import masked_errors, redact
from dlexp.seeding import global_states
from dlexp.tally import Tally
from dlexp.watchdog import Wait, Watchdog

if TYPE_CHECKING:
    from dlexp.demo.servers import Server

logger = logging.getLogger("dlexp")

_GRACE_S = 2
_inherited: list[object] = []
"""What a fork's parent had open. Dropping it here could end the parent's workers."""


@masked_errors()
@process_state.keeping_random()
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
    job = single(overrides, config_dir, config_name, to_train=True).jobs[0]
    return Batches(job.sharing(int(os.environ.get("LOCAL_WORLD_SIZE", 1))).experiment, place)


class Batches:
    """Each pass is the next epoch. A batch that the caller keeps is never overwritten."""

    def __init__(self, experiment: Experiment, place: tuple[int, int] | None) -> None:
        self._said: set[str] = set()
        resources = self._hold_resources()
        try:
            self._open(experiment, resources)
        except BaseException:
            self._release()
            raise
        self._place = place
        self._epoch = 0
        self._pass: Generator[Batch, None, None] | None = None
        self._passes = 0
        self._closed = False
        self._agreement: Agreement | None = None
        self.skipped: list[tuple[int, str]] = []
        """The ids that `on_error=skip` passed over in the last pass, each with the reason."""
        self.repeated: list[int] = []
        """The ids that the last pass gave again, in place of batches that it skipped whole."""

    def _hold_resources(self) -> ExitStack:
        """What this process needs while the batches are open. They go with the batches."""
        self._owner, resources = os.getpid(), ExitStack()
        self._release = weakref.finalize(self, _release, resources, self._owner)
        resources.enter_context(process_state.held())
        self._scratch = resources.enter_context(Scratch()).path
        self._watchdog = Watchdog()
        resources.callback(self._watchdog.stop)
        return resources

    def _open(self, experiment: Experiment, resources: ExitStack) -> None:
        if experiment.dataset.path is None and experiment.dataset.synthetic:
            self._say("dataset.path is not set, so these batches are synthetic.")
        listing = _Listing(experiment.stall_timeout_s)

        def ask(store: Store) -> bool:
            with self._watchdog.guard(listing.wait):
                return exists(listing, store)

        def start_server(storage: Served) -> "Server":
            from dlexp.demo.servers import Servers, serve

            return serve(resources.enter_context(Servers()), storage)

        location = locate(experiment, start_server, ask)
        if server := location.server:
            self._say(local_server_warning(server.name, server.version, server.emulated))
        with self._watchdog.guard(listing.wait):
            make_ready(listing, experiment.dataset, location, self._scratch / "index")
        self._index = Index.load(self._scratch / "index")
        for note in self._index.notes:
            self._say(note)
        wait = Wait("the device", experiment.startup_timeout_s, StallError.starting)
        wait.remind = logger.warning

        def announce(what: str) -> None:
            wait.what = what

        with self._watchdog.guard(wait):
            port, opening = experiment.device.open(), Opening(announce, str(self._scratch))
            self._input = RankInput(experiment, location.store, self._index, port, opening)

    def _say(self, text: str) -> None:
        """Warn, once."""
        if text not in self._said:
            self._said.add(text)
            logger.warning(redact(text))

    @cached_property
    def fingerprint(self) -> str:
        """Equal on ranks that listed the same data. Under torch.distributed dlexp compares them."""
        return fingerprint(self._index, self._input.rows)

    @property
    def ordered(self) -> bool:
        """Whether samples arrive in the sampler's order, and not in one of the loader's own."""
        return self._input.feed.ordered

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the next pass, which seeds its order and its random crops."""
        if epoch < 0:
            raise UsageError(f"An epoch cannot be negative: {epoch}.")
        self._epoch = epoch

    def _share(self) -> tuple[int, int, int, str]:
        """The next pass's epoch, rank and world size, and what `sampler.tail=auto` means there."""
        rank, world = self._place or distributed_place()
        return self._epoch, rank, world, "pad" if world > 1 else "keep"

    def __len__(self) -> int:
        """This rank's batches per epoch."""
        if self._input.iterable:
            raise TypeError("How many batches an iterable dataset gives is not known beforehand.")
        return self._input.count_batches(*self._share())

    @masked_errors()
    def __iter__(self) -> Iterator[Batch]:
        """Start the next epoch, and end the previous pass if it is still open."""
        if self._closed:
            raise UsageError("These batches are closed. Iterate inside the `with` block.")
        if os.getpid() != self._owner:
            self._take_over_after_fork()
        self._end_pass()
        epoch, rank, world, tail = self._share()
        self._check_sharding(rank, world)
        plan, tally = self._input.plan(epoch, rank, world, tail), Tally()
        self._pass = self._input.deliver(epoch, plan, tally)
        self._epoch += 1
        return self._deliver(self._pass, plan, tally, self._passes)

    def _take_over_after_fork(self) -> None:
        _inherited.extend([self._pass, self._input.feed])
        self._pass = None
        self._hold_resources()
        try:
            self._input.reopen(str(self._scratch))
        except BaseException:
            self._closed = True
            self._release()
            raise

    def _check_sharding(self, rank: int, world: int) -> None:
        rank_input = self._input
        if rank_input.iterable:
            workers = rank_input.experiment.loader.workers
            if warning := iterable_warning(world, workers, rank_input.audit):
                self._say(warning)
        elif world > 1 and self._agreement is None and (rank, world) == distributed_place():
            where = rank_input.store.where()
            self._agreement = Agreement(
                rank_input.experiment, where, self.fingerprint, rank_input.rows
            )
        if self._agreement:
            self._agreement.check()

    def _deliver(
        self, source: Generator[Batch, None, None], plan: Plan, tally: Tally, number: int
    ) -> Iterator[Batch]:
        owner, count, rows = self._owner, 0, 0
        try:
            with masked_errors():
                self._input.check_unchanged()
                batch = self._first(source)
                while batch is not None:
                    count, rows = count + 1, rows + len(batch["id"])
                    # Trainers take `len()` batches and ask for no more, so they are told now.
                    last = self._input.work.skip_bad and count == plan.batches
                    if last and not self._input.iterable and self._next(source) is None:
                        self._conclude(plan, tally, rows)
                        yield batch
                        return
                    yield batch
                    del batch
                    if os.getpid() != owner:
                        raise UsageError("This pass began before a fork. Start a new one here.")
                    batch = self._next(source)
                if number != self._passes:  # never let that look like the end of an epoch
                    raise DlexpError(
                        "This pass was ended by a newer pass, or by closing the batches."
                    )
                self._conclude(plan, tally, rows)
        finally:
            if os.getpid() == owner:
                source.close()
                self._say_notices(tally)  # trainers often leave a pass before its end

    def _first(self, source: Iterator[Batch]) -> Batch | None:
        """The trainer waits for this one, so any draw meanwhile is by the loader's threads."""
        if not self._input.work.own_code:
            return self._next(source)
        before = global_states()
        batch = self._next(source)
        if shared := [name for name, state in global_states().items() if state != before[name]]:
            self._say(
                f"{self._input.experiment.dataset.own_code} draws from the global generator of "
                f"{' and '.join(shared)}, which the loader's threads share with your program. "
                "`seed` does not reach it, and ranks that you seed alike will augment alike. "
                "Workers in processes have their own: use loader=torch, or loader.processes=auto."
            )
        return batch

    def _next(self, source: Iterator[Batch]) -> Batch | None:
        if self._input.feed.times_out:
            return next(source, None)
        wait = Wait("the loader", self._input.experiment.stall_timeout_s, grace_s=_GRACE_S)
        with self._watchdog.guard(wait):
            return next(source, None)

    def _conclude(self, plan: Plan, tally: Tally, rows: int) -> None:
        """Say what a whole pass left out or repeated, and check that its data held still."""
        rank_input = self._input
        rank_input.check_unchanged()
        if self._agreement:
            self._agreement.check()
        self.skipped = sorted(dict(tally.skipped).items())
        bad = {sample for sample, _ in self.skipped}
        again = (n for ranges in plan.refills for n in rank_input.to_ids(ids_of(ranges)).tolist())
        self.repeated = [sample for sample in again if sample not in bad]
        if self.skipped:
            first = redact(self.skipped[0][1])
            logger.warning("Skipped %d sample(s). First: %s", len(self.skipped), first)
        if self.repeated:
            logger.warning(refill_warning(len(self.repeated)))
        self._say_notices(tally)
        if (
            rank_input.iterable
            and rank_input.audit == "count"
            and rows > rank_input.rows
            and not plan.was_cut
        ):
            self._say(
                f"{rows:,} samples arrived, and this iterable dataset has {rank_input.rows:,}. "
                "Each worker seems to read it all: shard it by get_worker_info()."
            )

    def _say_notices(self, tally: Tally) -> None:
        for text, seen in tally.notices.items():
            if text not in self._said:
                self._said.add(text)
                self._say(seen.sentence(text))

    def _end_pass(self) -> None:
        self._passes += 1
        if self._pass is not None:
            self._pass.close()

    @process_state.keeping_random()
    def close(self) -> None:
        self._closed = True
        if os.getpid() != self._owner:
            _inherited.append(self)
            return
        try:
            self._end_pass()
            self._input.close()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Listing:
    """Tells the watchdog what a run's listing tells its supervisor."""

    def __init__(self, stall_timeout_s: float) -> None:
        self._limit_s = stall_timeout_s
        self.wait = Wait("", None, grace_s=_GRACE_S)
        self.progress = self.wait.progress

    def begin(self, name: str, total: int = 0, waits_for: str = "") -> None:
        self.progress[0] = 0
        self.wait.what = f"the {name} of {waits_for}"
        self.wait.limit_s = self._limit_s if waits_for else None


def _release(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        resources.close()
