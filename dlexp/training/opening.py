"""Open an experiment's input inside the user's own process, and give back all that it took."""

import logging
import os
import weakref
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

from dlexp import process_state
from dlexp.contracts import Experiment, Served, Store
from dlexp.errors import StallError
from dlexp.index import Index
from dlexp.input.agreement import Agreement, distributed_place, fingerprint
from dlexp.input.location import exists, locate
from dlexp.input.preparation import make_ready
from dlexp.input.rank import Opening, RankInput
from dlexp.input.warnings import iterable_warning, local_server_warning
from dlexp.scratch import Scratch
from dlexp.secrets import redact
from dlexp.watchdog import Wait, Watchdog

if TYPE_CHECKING:
    from dlexp.demo.servers import Server

logger = logging.getLogger("dlexp")

GRACE_S = 2
inherited: list[object] = []
"""What a fork's parent had open. Dropping it here could end the parent's workers."""


class OpenInput:
    """The listed data and the open loader. They are released when this is closed or dropped."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.said: set[str] = set()
        self._agreement: Agreement | None = None
        resources = self._hold_resources()
        try:
            self._index = self._list(resources)
            self.input = self._open()
        except BaseException:
            self._release()
            raise

    def _hold_resources(self) -> ExitStack:
        self.owner, resources = os.getpid(), ExitStack()
        self._release = weakref.finalize(self, _release, resources, self.owner)
        resources.enter_context(process_state.held())
        self._scratch = resources.enter_context(Scratch()).path
        self.watchdog = Watchdog()
        resources.callback(self.watchdog.stop)
        return resources

    def _list(self, resources: ExitStack) -> Index:
        experiment = self.experiment
        if experiment.dataset.path is None and experiment.dataset.synthetic:
            self.say("dataset.path is not set, so these batches are synthetic.")
        listing = _Listing(experiment.stall_timeout_s)

        def ask(store: Store) -> bool:
            with self.watchdog.guard(listing.wait):
                return exists(listing, store)

        def start_server(storage: Served) -> "Server":
            from dlexp.demo.servers import Servers, serve

            return serve(resources.enter_context(Servers()), storage)

        location = locate(experiment, start_server, ask)
        self._store = location.store
        if server := location.server:
            self.say(local_server_warning(server.name, server.version, server.emulated))
        with self.watchdog.guard(listing.wait):
            make_ready(listing, experiment.dataset, location, self._scratch / "index")
        index = Index.load(self._scratch / "index")
        for note in index.notes:
            self.say(note)
        return index

    def _open(self) -> RankInput:
        wait = Wait("the device", self.experiment.startup_timeout_s, StallError.starting)
        wait.remind = logger.warning

        def announce(what: str) -> None:
            wait.what = what

        with self.watchdog.guard(wait):
            port, opening = self.experiment.device.open(), Opening(announce, str(self._scratch))
            return RankInput(self.experiment, self._store, self._index, port, opening)

    def say(self, text: str) -> None:
        """Warn, once."""
        if text not in self.said:
            self.said.add(text)
            logger.warning(redact(text))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._index, self.input.rows)

    def take_over_after_fork(self) -> None:
        inherited.append(self.input.feed)
        self._hold_resources()
        try:
            self.input.reopen(str(self._scratch))
        except BaseException:
            self._release()
            raise

    def check_sharding(self, rank: int, world: int) -> None:
        """Warn or raise if the ranks' shares may not make up the data."""
        experiment, rank_input = self.experiment, self.input
        if rank_input.iterable:
            if warning := iterable_warning(world, experiment.loader.workers, rank_input.audit):
                self.say(warning)
        elif world > 1 and self._agreement is None and (rank, world) == distributed_place():
            where = rank_input.store.where()
            self._agreement = Agreement(experiment, where, self.fingerprint, rank_input.rows)
        if warning := rank_input.planner.lane_warning(world):
            self.say(warning)
        self.check_agreement()

    def check_agreement(self) -> None:
        if self._agreement:
            self._agreement.check()

    def close(self) -> None:
        try:
            self.input.close()
        finally:
            self._release()


class _Listing:
    """Tells the watchdog what a run's listing tells its supervisor."""

    def __init__(self, stall_timeout_s: float) -> None:
        self._limit_s = stall_timeout_s
        self.wait = Wait("", None, grace_s=GRACE_S)
        self.progress = self.wait.progress

    def begin(self, name: str, total: int = 0, waits_for: str = "") -> None:
        self.progress[0] = 0
        self.wait.what = f"the {name} of {waits_for}"
        self.wait.limit_s = self._limit_s if waits_for else None


def _release(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        resources.close()
