"""Derive summaries and rankings from the raw epochs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from dlexp.results.intervals import interval, ratio
from dlexp.results.schema import Epoch, OwnCode, Percentiles, Result, Summary, Trial

# Epochs of one process agree better than processes do, so without repeats this gap is a tie.
UNREPEATED_TIE = 0.05


def percentiles(values: Sequence[float]) -> Percentiles | None:
    if not len(values):
        return None
    p50, p95, p99 = np.percentile(values, [50, 95, 99]).tolist()
    return Percentiles(p50=p50, p95=p95, p99=p99)


def histogram_percentiles(histograms: Iterable[Mapping[str, int]]) -> Percentiles | None:
    """The least time within which that share of all the reads were done."""
    steps = sorted((float(at), count) for part in histograms for at, count in part.items())
    if not steps:
        return None
    done = np.cumsum([count for _, count in steps])
    p50, p95, p99 = (steps[done.searchsorted(done[-1] * p / 100)][0] for p in (50, 95, 99))
    return Percentiles(p50=p50, p95=p95, p99=p99)


def steady(epochs: Sequence[Epoch]) -> list[Epoch]:
    """The epochs that a summary uses: all but each repeat's first, if that leaves any."""
    return [epoch for epoch in epochs if epoch.epoch > 0] or list(epochs)


def rates(epochs: Sequence[Epoch]) -> list[float]:
    """Observations of samples/s: one per repeat if there are several, else one per epoch."""
    used = steady(epochs)
    repeats = [[e for e in used if e.repeat == r] for r in sorted({e.repeat for e in used})]
    groups = repeats if len(repeats) > 1 else [[epoch] for epoch in used]
    return [sum(e.samples for e in group) / sum(e.seconds for e in group) for group in groups]


def _per(values: Iterable[float | None], total: float) -> float | None:
    """The sum over `total`. A sum with an unknown term is unknown."""
    terms = list(values)
    known = [term for term in terms if term is not None]
    return sum(known) / total if len(known) == len(terms) else None


def _per_stage(epochs: Sequence[Mapping[str, float | None]], total: int) -> dict[str, float | None]:
    stages = dict.fromkeys(stage for epoch in epochs for stage in epoch)
    return {stage: _per((epoch.get(stage, 0) for epoch in epochs), total) for stage in stages}


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _graph_ratio(epochs: Sequence[Epoch], amount: str, per: str) -> float | None:
    total = _per((getattr(e.graph, per, None) for e in epochs), 1)
    return _per((getattr(e.graph, amount) for e in epochs), total) if total else None


def summarise(
    epochs: Sequence[Epoch], trials: Sequence[Trial], floor: float | None = None
) -> Summary:
    used = steady(epochs)
    seconds, samples = sum(e.seconds for e in used), sum(e.samples for e in used)
    observed = rates(epochs)
    peaks = [t.peak_memory_bytes for t in trials if t.peak_memory_bytes is not None]
    busy = _per((e.utilization and e.utilization * e.seconds for e in used), seconds)
    size = sum(e.bytes_read or 0 for e in used)
    hits = (
        None if e.store_hit_rate is None else e.store_hit_rate * (e.bytes_read or 0) for e in used
    )
    return Summary(
        samples_per_s=samples / seconds,
        samples_per_s_stdev=stdev(observed) if len(observed) > 1 else None,
        samples_per_s_interval=interval(samples / seconds, observed) if min(observed) else None,
        bytes_per_s=_per((e.bytes_read for e in used), seconds),
        first_batch_s=_per((e.first_batch_s for e in used), len(used)),
        wait_s=percentiles([wait for e in used for rank in e.ranks for wait in rank.waits_s]),
        read_latency_s=histogram_percentiles(s.histogram for e in used for s in e.servers),
        requests=_total([e.requests for e in used]),
        retries=_total([e.retries for e in used]),
        store_hit_rate=_per(hits, size) if size else None,
        utilization=busy,
        utilization_floor=floor,
        meets_floor=None if busy is None or floor is None else busy >= floor,
        cpu_s_per_sample=_per((e.cpu_s for e in used), samples),
        peak_memory_bytes=max(peaks, default=None),
        edges_per_s=_graph_ratio(used, "edges", "sample_active_s"),
        gather_bytes_per_s=_graph_ratio(used, "gather_bytes", "gather_active_s"),
        cache_hit_rate=_graph_ratio(used, "cache_hits", "nodes"),
        stage_s_per_sample=_per_stage([e.stages for e in used], samples),
        stage_cpu_s_per_sample=_per_stage([e.stages_cpu for e in used], samples),
        stage_blocked_s_per_sample=_per_stage([e.stages_blocked for e in used], samples),
    )


def own_code(summary: Summary) -> OwnCode | None:
    """The time in a user's Dataset or transform, if one was timed."""
    for stage, blocked in summary.stage_blocked_s_per_sample.items():
        cpu = summary.stage_cpu_s_per_sample[stage]
        return OwnCode(cpu_s_per_sample=cpu or 0, blocked_s_per_sample=blocked or 0)
    return None


def others_share(epochs: Sequence[Epoch]) -> float:
    """Of the CPUs, what other programs are known to have taken over these epochs."""
    taken = sum((epoch.other_cpu_share or 0) * epoch.seconds for epoch in epochs)
    return taken / sum(epoch.seconds for epoch in epochs)


def significant(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether the interval of their ratio leaves out 1. Each side needs two values."""
    found = ratio(a, b)
    return not (found.low or 0) <= 1 <= (found.high or math.inf)


def apart(first: Result, second: Result) -> bool:
    a, b = rates(first.epochs), rates(second.epochs)
    repeated = min(len(first.trials), len(second.trials)) > 1
    if not repeated and abs(fmean(a) - fmean(b)) < UNREPEATED_TIE * max(fmean(a), fmean(b)):
        return False
    return min(len(a), len(b)) < 2 or significant(a, b)


class Place(NamedTuple):
    place: int | None
    """None where a comparison would be one of emulators."""
    tied: bool
    result: Result


def ranking(results: Iterable[Result]) -> list[Place]:
    """Finished jobs, fastest first. Jobs share a place only if no two of them are told apart."""
    finished = [result for result in results if result.status == "ok"]
    unranked = _incomparable(finished)
    finished = [result for result in finished if not any(result is other for other in unranked)]
    groups: list[list[Result]] = []
    for result in sorted(finished, key=lambda result: -(result.summary.samples_per_s or 0)):
        if not groups or any(apart(other, result) for other in groups[-1]):
            groups.append([])
        groups[-1].append(result)
    places: list[Place] = []
    for group in groups:
        places += [Place(len(places) + 1, len(group) > 1, result) for result in group]
    return places + [Place(None, False, result) for result in unranked]


def _incomparable(results: Sequence[Result]) -> list[Result]:
    """An emulator's speed says nothing of the store that it imitates."""
    servers = [result.environment.local_server for result in results]
    stores = {(s and s.name, r.ran.get("storage")) for s, r in zip(servers, results, strict=True)}
    emulated = [r for s, r in zip(servers, results, strict=True) if s and s.emulated]
    if len(stores) < 2 or not emulated:
        return []
    return emulated if len(results) - len(emulated) > 1 else list(results)
