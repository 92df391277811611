"""One node's part in a trial. Every node runs these same steps."""

import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from dlexp.config.jobs import Command, Job
from dlexp.contracts import Device, Place
from dlexp.demo.servers import Servers
from dlexp.errors import UsageError
from dlexp.host import usable_cpus
from dlexp.index import Index
from dlexp.nodes.joining import interface_of, joined
from dlexp.nodes.launch import Launch
from dlexp.nodes.team import Team
from dlexp.results.console import Screen
from dlexp.results.schema import Node
from dlexp.runner import forkserver
from dlexp.runner.group import Meeting
from dlexp.runner.process import Call, Supervisor
from dlexp.runner.trial import run_trial
from dlexp.scratch import Scratch
from dlexp.secrets import redact
from dlexp.session.data import Site, Timings, exists, locate, make_ready, stage
from dlexp.session.signals import deferred_signals


@dataclass(frozen=True)
class Listing:
    index: Index
    timings: Timings


class Setup(NamedTuple):
    job: Job
    topology: list[Node]
    site: Site
    listing: Listing


class Measured(NamedTuple):
    peak_memory_bytes: int | None
    """Of the node that needed most."""
    stacks: list[Any]


@contextmanager
def open_station(command: Command, screen: Screen) -> Iterator["Station"]:
    launch = Launch.find()
    timeout = max(job.experiment.stall_timeout_s for job in command.jobs)
    work = {"dlexp's version": version("dlexp"), "the number of jobs": len(command.jobs)}
    for job in command.jobs:
        name = f"job {job.origin}" if command.sweep else ""
        work[name] = redact(job.asked | {"tracking": None})
    if launch.world > 1:
        screen.say(f"Joining as RANK={launch.rank} of {launch.world}, at {launch.address}")
    with (
        deferred_signals() as check,
        forkserver.kept(),
        joined(launch, work, timeout, check) as team,
        Scratch() as scratch,
        Servers(screen.say, check) as servers,
    ):
        yield Station(team, screen, scratch.path, servers)


def _count(link: object, device: Device) -> int:
    return device.count()


@dataclass
class Station:
    """Its trials share listings and local servers."""

    team: Team
    screen: Screen
    scratch: Path
    servers: Servers
    _listings: dict[tuple[object, ...], Listing] = field(default_factory=dict)
    _devices: dict[tuple[object, ...], int] = field(default_factory=dict)
    _topology: list[Node] = field(default_factory=list)

    def _supervisor(self, job: Job) -> Supervisor:
        return Supervisor(
            self.screen.progress,
            self.team.check,
            stall_timeout_s=job.experiment.stall_timeout_s,
            env=job.env,
            startup_timeout_s=job.experiment.startup_timeout_s,
            say=lambda text: self.screen.say(f"  {text}"),
        )

    def topology(self, job: Job) -> list[Node]:
        ours = Node(
            node=self.team.node, host=platform.node(), ranks=self._ranks(job), cpus=usable_cpus()
        )
        nodes = [Node.model_validate(node) for node in self.team.meet(ours.model_dump())]
        if nodes != self._topology:
            self.screen.topology(nodes)
        self._topology = nodes
        return nodes

    def _ranks(self, job: Job) -> int:
        asked, device, launched = job.experiment.ranks, job.experiment.device, self.team.launched
        if launched > 1 and asked not in ("auto", launched):
            raise UsageError(
                f"ranks={asked}, but the launcher started {launched} processes on this node. "
                "Leave ranks out."
            )
        if asked != "auto":
            return asked
        if launched > 1 or not device.several:
            return launched
        if (key := (type(device), *job.env.items())) not in self._devices:
            self._devices[key] = self._supervisor(job).call(_count, device)
        return self._devices[key]

    def listing(self, job: Job, site: Site) -> Listing:
        """Node 0 lists, and the others get a copy, so that an id means the same everywhere."""
        dataset, storage = job.experiment.dataset, job.experiment.storage
        place = (type(storage), storage.listing_options(), site.where(), job.experiment.on_error)
        key = (*place, type(dataset), dataset.index_options())
        if all(self.team.meet(key in self._listings)):
            return self._listings[key]
        folder, timings = Path(tempfile.mkdtemp(dir=self.scratch), "index"), Timings(0, None)
        if self.team.node == 0:
            timings = self._supervisor(job).call(make_ready, dataset, site, folder)
        elif site.backing or dataset.path is None:
            self._supervisor(job).call(stage, dataset, site)
        self.team.share(folder)
        self._listings[key] = Listing(Index.load(folder), timings)
        return self._listings[key]

    def fit(self, job: Job, topology: list[Node]) -> tuple[Job, Site]:
        tightest = min(topology, key=lambda node: node.cpus / node.ranks)
        job = job.sharing(tightest.ranks, tightest.cpus)
        return job, locate(
            job.experiment, self.servers, partial(self._supervisor(job).call, exists)
        )

    def measure(
        self,
        setup: Setup,
        repeat: int,
        record: Callable[[str, list[Any]], Any] = lambda topic, values: None,
    ) -> Measured:
        """On node 0, `record` gets what every rank brings to each meeting."""
        job, topology, site, listing = setup
        team, experiment = self.team, job.experiment

        def meet(topic: str, values: list[Any], watch: Callable[[], None]) -> Any:
            def decide(nodes: list[list[Any]]) -> Any:
                answer = record(topic, [value for node in nodes for value in node])
                return values[0] if topic == "first" else answer

            return team.meet(values, decide, watch)

        file = os.path.join(tempfile.mkdtemp(dir=self.scratch), "group")
        meeting = Meeting(file, team.address, experiment.stall_timeout_s)
        calls = [
            Call(
                (experiment, site.store, listing.index, repeat, place, meeting),
                self._environment(place, job) if place.world > 1 else {},
                f"Rank {place.rank}" if place.world > 1 else "",
            )
            for place in _places(topology, team.node)
        ]
        supervisor = self._supervisor(job)
        supervisor.meet = meet
        profiles = supervisor.call_each(run_trial, calls, [run_trial.__module__, "torch"])
        ours = [supervisor.peak_memory_bytes, [entry for stacks in profiles for entry in stacks]]
        peaks, stacks = zip(*team.meet(ours), strict=True)
        return Measured(None if None in peaks else max(peaks), [e for node in stacks for e in node])

    def _environment(self, place: Place, job: Job) -> dict[str, str]:
        """What torchrun would set, for the user's code."""
        defaults = {"OMP_NUM_THREADS": str(max(usable_cpus() // place.local_world, 1))}
        if interface := interface_of(self.team.own_address):
            defaults["GLOO_SOCKET_IFNAME"] = interface
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
        unset = {k: v for k, v in defaults.items() if k not in os.environ and k not in job.env}
        return unset | dict(zip(names, map(str, place), strict=True))


def _places(topology: list[Node], node: int) -> list[Place]:
    first, here = sum(other.ranks for other in topology[:node]), topology[node].ranks
    world = sum(other.ranks for other in topology)
    return [Place(first + local, world, local, here, node) for local in range(here)]
