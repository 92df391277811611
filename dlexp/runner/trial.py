"""One rank's epochs of one repeat, in a fresh process."""

import gc
import platform
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from dlexp.contracts import ENDLESS, Experiment, Place, Store
from dlexp.index import Index
from dlexp.profiling import sampled
from dlexp.results.schema import Audit, Epoch, GraphWork, Notice, Rank, Record, Skipped
from dlexp.results.statistics import histogram_percentiles
from dlexp.runner import group, pagecache, reads
from dlexp.runner.audit import Ledger
from dlexp.runner.child import Link
from dlexp.runner.loop import Timing, timed_pass
from dlexp.runner.merge import SKIPS_NAMED, Share, pack
from dlexp.runner.plan import Plan
from dlexp.runner.probes import ProbeRig
from dlexp.runner.resources import Cpu
from dlexp.runner.rig import Opening, Rig
from dlexp.seeding import seed_globals
from dlexp.tally import Tally

ENOUGH = "enough"
"""The answer to an epoch that ends a probe."""
_STAGES = ("read", "decode", "transfer", "step")


class Ready(Record):
    """Start-up is over."""

    ran: dict[str, str]
    samples: int
    elsewhere: bool


def run_trial(
    link: Link,
    experiment: Experiment,
    store: Store,
    index: Index,
    repeat: int,
    place: Place,
    meeting: group.Meeting,
) -> list[Any]:
    """Bring `Ready` to the meeting "ready", and a `Share` to each "epoch". Return the profile."""
    link.begin("starting")
    gc.disable()  # imports make millions of objects and no garbage
    link.awaiting("the device")
    port, barrier = experiment.device.open(place), None
    if place.world > 1:  # before the user's code is built, which may ask for its rank
        link.awaiting("the other ranks")
        group.join(place, meeting, port.backend, partial(link.meet, "first"))
        barrier = group.Barrier()
    _seed(experiment.seed)  # the same on all ranks, as a model's first weights should be
    scratch = tempfile.gettempdir()  # the supervisor made it for this process, and removes it
    parts = (experiment, store, index, port, Opening(link.awaiting, scratch, place.node == 0))
    with closing(ProbeRig(*parts, place) if experiment.probe else Rig(*parts)) as rig:
        link.awaiting("the step")
        trial = _Trial(link, rig, place, repeat, barrier)
        _seed(experiment.seed + place.rank)
        link.awaiting("")
        ran = {**store.details, **rig.source.details, **rig.feed.details, **port.details}
        ready = Ready(ran=ran, samples=rig.rows, elsewhere=rig.feed.elsewhere)
        gc.freeze()
        gc.enable()
        link.meet("ready", ready.model_dump())
        for number in range(experiment.epochs):
            if link.meet("epoch", trial.run_epoch(number).model_dump()) == ENOUGH:
                break
    return list(trial.stacks.stacks.items())


def _seed(seed: int) -> None:
    """For users' own code, on every device."""
    seed_globals(seed)
    import_module("torch").manual_seed(seed)


@dataclass
class _Trial:
    link: Link
    rig: Rig
    place: Place
    repeat: int
    barrier: group.Barrier | None

    def __post_init__(self) -> None:
        self.stacks = Tally()
        step, probe = self.rig.experiment.step, self.rig.experiment.probe
        stepping = probe is None or probe.stage in ("whole", "step")
        self.step = step.open(self.rig.port) if stepping else None
        self.each_step = self.barrier if stepping and step.barrier else None

    def run_epoch(self, number: int) -> Share:
        link, rig, place, experiment = self.link, self.rig, self.place, self.rig.experiment
        plan, tally = rig.plan(number, place.rank, place.world), Tally()
        self._check_unchanged()
        residency = self._page_cache(plan)
        counters = rig.store.cache_counters if place.rank == 0 else dict  # they cover all ranks
        counted = counters()
        ledger = Ledger(rig.ids if rig.audit == "ids" else 0)
        batches = rig.deliver(number, plan, tally)
        each_step = self.each_step
        total = 0 if plan.rows == ENDLESS else plan.rows
        link.begin(f"epoch {number}", total, waits_for="the loader or the step", timed=True)
        link.meet()

        before = Cpu.now()
        if self.barrier:  # supervisors let their ranks go at slightly different times
            self.barrier()
        if experiment.duration_s:
            warming = experiment.probe and not number
            plan.deadline = time.perf_counter() + experiment.duration_s / (4 if warming else 1)
        with sampled(experiment.profile, "training loop", self.stacks):
            timing = timed_pass(batches, rig.port, self.step, ledger, link.progress, each_step)
        after = Cpu.now()
        link.end()
        if each_step:
            each_step.finish()
        link.meet()  # the audit must take no CPU from a rank that is still on the clock

        self._check_unchanged()
        self.stacks.add(Tally(stacks=tally.stacks))
        seen = ""
        if rig.audit == "ids" and not rig.feed.ordered and plan.was_cut:
            counts, fault = ledger.audit_count(None)
        elif rig.audit == "ids":
            ledger.add_skipped([sample for sample, _ in tally.skipped])
            seen = pack(ledger.seen()) if place.world > 1 else ""
            counts, fault = ledger.audit(rig.due(plan))
            counts.repeated = sum(ranges.rows for ranges in plan.refills)
        else:  # an iterable's length may be one rank's, or that of all
            countable = rig.audit == "count" and not plan.was_cut and place.world == 1
            counts, fault = ledger.audit_count(plan.rows if countable else None)
        epoch = self._epoch(number, timing, tally, counts, residency.share(plan.rows))
        epoch.cache_servers = reads.cache_servers(counted, counters())
        if isinstance(rig, ProbeRig):
            epoch.setup_s = rig.setup.seconds
        if not (rig.feed.elsewhere or rig.feed.passing_processes):
            epoch.cpu_s = after.since(before)
        return Share(
            epoch=epoch,
            fault=fault,
            seen=seen,
            left_out=plan.dropped + plan.ranges.rows - plan.rows,
            cpus_busy_s=after.busy - before.busy,
            cpus_idle_s=after.idle - before.idle,
            cpus_stolen_s=after.stolen - before.stolen,
        )

    def _check_unchanged(self) -> None:
        if self.place.local_rank == 0:  # a node's ranks all see the same files
            self.rig.check_unchanged()

    def _page_cache(self, plan: Plan) -> pagecache.Residency:
        rig = self.rig
        if rig.experiment.form == "opaque" or not plan.rows:
            return pagecache.Residency([])
        if rig.experiment.cache == "keep":
            return pagecache.measure(rig.store, rig.source, plan.ranges)
        self.link.begin("evicting the page cache")
        return pagecache.evict(rig.store, rig.source, plan.ranges)

    def _epoch(
        self, number: int, timing: Timing, tally: Tally, audit: Audit, cached: float | None
    ) -> Epoch:
        """This rank's raw figures. `merge` derives the rest."""
        size = tally.bytes_read if self.rig.experiment.form == "tasks" else None
        servers = reads.servers(tally)
        rank = Rank(
            rank=self.place.rank,
            node=self.place.node,
            host=platform.node(),
            device=self.rig.port.name,
            seconds=timing.seconds,
            samples=audit.delivered,
            bytes_read=size,
            waits_s=[round(wait, 7) for wait in timing.waits],
            barrier_s=timing.barrier_s,
            utilization=timing.utilization,
            read_latency_s=histogram_percentiles(server.histogram for server in servers),
            cache=pagecache.state(cached),
        )
        stages = {**dict.fromkeys(_STAGES), **tally.seconds, "step": timing.step_s}
        for name, seconds in (("overrun", timing.overrun_s), ("barrier", timing.barrier_s)):
            if seconds is not None:
                stages[name] = seconds
        return Epoch(
            repeat=self.repeat,
            epoch=number,
            seconds=rank.seconds,
            samples=rank.samples,
            batches=len(timing.waits),
            bytes_read=size,
            requests=tally.requests or None,
            retries=None if size is None else tally.retries,
            samples_per_s=rank.samples / rank.seconds,
            utilization=timing.utilization,
            cache=rank.cache,
            cached_share=cached,
            store_hit_rate=1.0 if self.rig.store.always_cached else None,
            audit=audit,
            skipped=[Skipped(id=i, reason=why) for i, why in sorted(tally.skipped)[:SKIPS_NAMED]],
            ranks=[rank],
            servers=servers,
            stages=stages,
            stages_cpu=dict(tally.cpu_seconds),
            stages_blocked=dict(tally.blocked_seconds),
            counts=dict(tally.counts),
            notices={text: Notice(**seen._asdict()) for text, seen in tally.notices.items()},
            decoded_on=dict(tally.decoded_on),
            graph=self._graph(tally) if "edges" in tally.amounts else None,
        )

    def _graph(self, tally: Tally) -> GraphWork:
        one_clock = len(tally.decoded_on) < 2
        return GraphWork(
            cache_hits=tally.amounts.get("cache_hits"),
            sample_active_s=tally.active_s("sample") if one_clock else None,
            gather_active_s=tally.active_s("gather") if one_clock else None,
            **{name: tally.amounts[name] for name in ("edges", "nodes", "gather_bytes")},
        )
