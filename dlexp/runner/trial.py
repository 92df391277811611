"""One repeat's epochs, in a fresh process."""

import platform
import random
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from dlexp.contracts import Batch, Experiment, Store
from dlexp.errors import DlexpError
from dlexp.index import Index
from dlexp.results.schema import Epoch, Rank, Skipped
from dlexp.results.statistics import histogram_percentiles, percentiles
from dlexp.runner import pagecache, reads
from dlexp.runner.audit import audit
from dlexp.runner.child import Link
from dlexp.runner.loop import timed_pass
from dlexp.runner.plan import ids_of
from dlexp.runner.resources import Cpu
from dlexp.runner.rig import Rig
from dlexp.tally import Tally

_STAGES = ("read", "decode", "transfer", "step")
_SKIPS_NAMED = 100


class Ready(NamedTuple):
    """Start-up is over."""

    ran: dict[str, str]
    samples: int


def run_trial(link: Link, experiment: Experiment, store: Store, index: Index, repeat: int) -> None:
    """Send `Ready`, then each `Epoch`."""
    link.begin("starting")
    with closing(Rig(experiment, store, index)) as rig:
        step = experiment.step.open()
        _seed_globals(experiment.seed)
        link.send(Ready(store.details | rig.source.details | rig.port.details, rig.blocks.rows))
        for number in range(experiment.epochs):
            epoch, fault = _run_epoch(link, rig, step, repeat, number)
            link.send(epoch)
            link.sync()
            if fault:
                raise DlexpError(f"The audit of epoch {number} failed: {fault}.")
            if not epoch.samples:
                raise DlexpError(f"Every sample was skipped. The first: {epoch.skipped[0].reason}")


def _seed_globals(seed: int) -> None:
    """For users' own transforms; dlexp's parts use no global generator."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _run_epoch(
    link: Link, rig: Rig, step: Callable[[Batch], None] | None, repeat: int, number: int
) -> tuple[Epoch, str | None]:
    experiment, tally = rig.experiment, Tally()
    plan = rig.plan(number)
    if experiment.cache == "cold":
        link.begin("evicting the page cache")
        residency = pagecache.evict(rig.store, rig.source, plan.ranges)
    else:
        residency = pagecache.measure(rig.store, rig.source, plan.ranges)
    counted = rig.store.cache_counters()
    batches = rig.feed.batches(number, plan.tasks(), tally)
    link.begin(f"epoch {number}", plan.rows, waits_for="the loader or the step", timed=True)
    link.sync()

    before = Cpu.now()
    if experiment.duration_s:
        plan.deadline = time.perf_counter() + experiment.duration_s
    timing = timed_pass(batches, rig.port, step, tally, link.progress)
    after = Cpu.now()
    link.end()

    caches = reads.cache_servers(counted, rig.store.cache_counters())
    servers = reads.servers(tally)
    delivered = np.frombuffer(timing.ids, np.int64)
    counts, fault = audit(ids_of(plan.due()), delivered, [sample for sample, _ in tally.skipped])
    cached = residency.share(plan.rows)
    rank = Rank(
        rank=0,
        host=platform.node(),
        seconds=timing.seconds,
        samples=len(delivered),
        bytes_read=tally.bytes_read,
        waits_s=[round(wait, 7) for wait in timing.waits],
    )
    epoch = Epoch(
        repeat=repeat,
        epoch=number,
        seconds=rank.seconds,
        samples=rank.samples,
        batches=len(timing.waits),
        bytes_read=tally.bytes_read,
        requests=tally.requests or None,
        retries=tally.retries,
        samples_per_s=rank.samples / rank.seconds,
        bytes_per_s=tally.bytes_read / rank.seconds,
        first_batch_s=timing.waits[0] if timing.waits else None,
        wait_s=percentiles(rank.waits_s),
        read_latency_s=histogram_percentiles(server.histogram for server in servers),
        utilization=timing.utilization,
        cpu_s=after.ours - before.ours,
        other_cpu_share=after.others_share(before),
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
