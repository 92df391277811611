"""One repeat's epochs, in a fresh process."""

import platform
import random
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from dlexp.contracts import ENDLESS, Batch, Experiment, Store
from dlexp.errors import DlexpError
from dlexp.index import Index
from dlexp.profiling import sampled
from dlexp.results.schema import Epoch, Rank, Skipped
from dlexp.results.statistics import histogram_percentiles, percentiles
from dlexp.runner import pagecache, reads
from dlexp.runner.audit import Ledger
from dlexp.runner.child import Link
from dlexp.runner.loop import timed_pass
from dlexp.runner.resources import Cpu
from dlexp.runner.rig import Rig
from dlexp.tally import Tally

_STAGES = ("read", "decode", "transfer", "step")
_SKIPS_NAMED = 100


class Ready(NamedTuple):
    """Start-up is over."""

    ran: dict[str, str]
    samples: int
    elsewhere: bool


def run_trial(link: Link, experiment: Experiment, store: Store, index: Index, repeat: int) -> Tally:
    """Send `Ready`, then each `Epoch`. What it returns has the profile's stacks."""
    link.begin("starting")
    stacks = Tally()
    with closing(Rig(experiment, store, index)) as rig:
        step = experiment.step.open()
        _seed_globals(experiment.seed)
        ran = {**store.details, **rig.source.details, **rig.feed.details, **rig.port.details}
        link.send(Ready(ran, rig.blocks.rows, rig.feed.elsewhere))
        for number in range(experiment.epochs):
            epoch, fault = _run_epoch(link, rig, step, repeat, number, stacks)
            link.send(epoch)
            link.sync()
            if fault:
                raise DlexpError(f"The audit of epoch {number} failed: {fault}.")
            if not epoch.samples and not epoch.skipped:
                raise DlexpError(f"Epoch {number} had no samples. Can the dataset be read again?")
            if not epoch.samples:
                raise DlexpError(f"Every sample was skipped. The first: {epoch.skipped[0].reason}")
    return stacks


def _seed_globals(seed: int) -> None:
    """For users' own transforms; dlexp's parts use no global generator."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _run_epoch(
    link: Link,
    rig: Rig,
    step: Callable[[Batch], None] | None,
    repeat: int,
    number: int,
    stacks: Tally,
) -> tuple[Epoch, str | None]:
    experiment, tally = rig.experiment, Tally()
    plan = rig.plan(number)
    if experiment.form == "opaque":
        residency = pagecache.Residency([])
    elif experiment.cache == "cold":
        link.begin("evicting the page cache")
        residency = pagecache.evict(rig.store, rig.source, plan.ranges)
    else:
        residency = pagecache.measure(rig.store, rig.source, plan.ranges)
    counted = rig.store.cache_counters()
    batches = rig.feed.batches(number, plan, tally)
    ledger = Ledger(rig.ids if rig.feed.audit == "ids" else 0)
    total = 0 if plan.rows == ENDLESS else plan.rows
    link.begin(f"epoch {number}", total, waits_for="the loader or the step", timed=True)
    link.sync()

    before = Cpu.now()
    if experiment.duration_s:
        plan.deadline = time.perf_counter() + experiment.duration_s
    with sampled(experiment.profile, "training loop", stacks):
        timing = timed_pass(batches, rig.port, step, tally, ledger, link.progress)
    after = Cpu.now()
    link.end()

    caches = reads.cache_servers(counted, rig.store.cache_counters())
    servers = reads.servers(tally)
    stacks.add(Tally(stacks=tally.stacks))
    if rig.feed.audit == "ids":
        counts, fault = ledger.audit(plan.due(), [sample for sample, _ in tally.skipped])
    else:
        countable = rig.feed.audit == "count" and not plan.was_cut
        counts, fault = ledger.audit_count(plan.rows if countable else None)
    size = tally.bytes_read if experiment.form == "tasks" else None
    cached = residency.share(plan.rows)
    cpu_unseen = rig.feed.elsewhere or rig.feed.passing_processes
    rank = Rank(
        rank=0,
        host=platform.node(),
        seconds=timing.seconds,
        samples=ledger.rows,
        bytes_read=size,
        waits_s=[round(wait, 7) for wait in timing.waits],
    )
    epoch = Epoch(
        repeat=repeat,
        epoch=number,
        seconds=rank.seconds,
        samples=rank.samples,
        batches=len(timing.waits),
        bytes_read=size,
        requests=tally.requests or None,
        retries=None if size is None else tally.retries,
        samples_per_s=rank.samples / rank.seconds,
        bytes_per_s=None if size is None else size / rank.seconds,
        first_batch_s=timing.waits[0] if timing.waits else None,
        wait_s=percentiles(rank.waits_s),
        read_latency_s=histogram_percentiles(server.histogram for server in servers),
        utilization=timing.utilization,
        cpu_s=None if cpu_unseen else after.since(before),
        other_cpu_share=None if cpu_unseen else after.others_share(before),
        cache=pagecache.state(cached),
        cached_share=cached,
        store_hit_rate=1.0 if rig.store.always_cached else reads.hit_rate(caches, tally.bytes_read),
        audit=counts,
        skipped=[Skipped(id=i, reason=why) for i, why in sorted(tally.skipped)[:_SKIPS_NAMED]],
        ranks=[rank],
        servers=servers,
        cache_servers=caches,
        stages={**dict.fromkeys(_STAGES), **tally.seconds, "step": timing.step_s},
        stages_cpu=dict(tally.cpu_seconds),
        counts=dict(tally.counts),
    )
    return epoch, fault
