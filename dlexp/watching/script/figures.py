"""Turn the log of one loader into its figures, and its passes into a result's epochs."""

import os
import platform
from collections import Counter, defaultdict
from itertools import accumulate
from typing import Any

from dlexp.results.events import STALL_S, find_stalls
from dlexp.results.schema import Audit, Epoch, Rank
from dlexp.results.script import Cost, LoaderRank, ScriptLoader
from dlexp.results.statistics import percentiles
from dlexp.results.timeline import Timeline, TimelineBuilder
from dlexp.watching.script.logs import Loader, Pass
from dlexp.watching.share import wait_share


def figures_of(loader: Loader) -> ScriptLoader:
    """Return a loader's figures. They are those of the rank that waits most, as all wait for it."""
    ranks = [_rank(rank, loader) for rank in sorted(loader.ranks)]
    worst = max(ranks, key=lambda rank: rank.wait_share or 0)
    passes = loader.ranks[worst.rank]
    file, _, line = passes[0].event["where"].rpartition(":")
    profiles = [profile for own in loader.profiles.values() for profile in own]
    samples, batches = sum(p.samples for p in loader.passes), sum(r.batches for r in ranks)
    return ScriptLoader(
        where=f"{file.removeprefix(os.getcwd() + os.sep)}:{line}",
        role=None if passes[0].event["gradients"] else "validation",
        settings=passes[-1].event["settings"],
        batches=batches,
        samples=samples,
        seconds=sum(one.seconds for one in passes),
        wait_share=worst.wait_share,
        step_ms=worst.step_ms,
        startup_s=[one.waits[0] for one in passes],
        setup_s=_setup_s(profiles),
        costliest=_costs(profiles, samples / batches, passes[0].event["settings"]["iterable"]),
        ranks=ranks,
    )


def _rank(rank: int, loader: Loader) -> LoaderRank:
    """Return one rank's figures, without each pass's first batch and first step."""
    passes = loader.ranks[rank]
    steps = [step for one in passes for step in one.steps[1:]]
    step_s = sum(steps) / len(steps) if steps else None
    fetch_s = _later_fetch_s(loader.profiles[rank])
    return LoaderRank(
        rank=rank,
        batches=sum(len(one.waits) for one in passes),
        wait_share=_wait_share(passes),
        step_ms=None if step_s is None else 1000 * step_s,
        fetch_ms=None if fetch_s is None else 1000 * fetch_s,
    )


def _total(profiles: list[dict[str, Any]], key: str) -> float:
    return float(sum(profile[key] for profile in profiles))


def _later_fetch_s(profiles: list[dict[str, Any]]) -> float | None:
    count = _total(profiles, "laters")
    return _total(profiles, "laters_s") / count if count else None


def _setup_s(profiles: list[dict[str, Any]]) -> float | None:
    """Return how much longer a worker's first batch takes than its later ones."""
    if (later_s := _later_fetch_s(profiles)) is None:
        return None
    return max(_total(profiles, "firsts_s") / _total(profiles, "firsts") - later_s, 0)


def _costs(profiles: list[dict[str, Any]], rows: float, iterable: bool) -> list[Cost]:
    """Return the time of each named step for a sample, the largest first."""
    if not (batches := _total(profiles, "firsts") + _total(profiles, "laters")):
        return []
    table, count = ("later", "timed") if _total(profiles, "timed") else ("first", "firsts")
    timed = _total(profiles, count)
    seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0])
    for kind, name, cpu, blocked in (row for profile in profiles for row in profile[table]):
        seconds[kind, name][0] += cpu / timed
        # A file's `read` cannot be wrapped, but it is what a Dataset or a decoder blocks in.
        seconds[("read", "read") if kind in ("dataset", "decode") else (kind, name)][1] += (
            blocked / timed
        )
    seconds["hand-over", "hand-over"][0] = _total(profiles, "hand_over_s") / batches
    if iterable and (setup_s := _setup_s(profiles)):
        first = [row for profile in profiles for row in profile["first"]]
        on_cpu = sum(row[2] for row in first) / _total(profiles, "firsts_s")
        each = setup_s * _total(profiles, "firsts") / batches
        seconds["set-up", "set-up"] = [each * on_cpu, each * (1 - on_cpu)]
    whole = sum(map(sum, seconds.values()))
    costs = [
        Cost(
            name=name,
            kind=kind,
            share=(cpu + blocked) / whole,
            cpu_ms=1000 * cpu / rows,
            blocked_ms=1000 * blocked / rows,
        )
        for (kind, name), (cpu, blocked) in seconds.items()
        if cpu + blocked
    ]
    return sorted(costs, key=lambda cost: -cost.share)


def epochs_of(loader: Loader) -> list[Epoch]:
    """Return the passes that every rank made."""
    together = zip(*(loader.ranks[rank] for rank in sorted(loader.ranks)), strict=False)
    return [_epoch(number, passes) for number, passes in enumerate(together)]


def _arrivals(one: Pass) -> list[float]:
    """Return how far into the pass each batch came."""
    return list(accumulate(map(sum, zip(one.waits, [0, *one.steps], strict=False))))


def _long_waits(one: Pass) -> dict[int, float]:
    """Return how far into the pass each long wait began, by the number of its batch."""
    pairs = enumerate(zip(_arrivals(one), one.waits, strict=False))
    return {batch: arrived - wait for batch, (arrived, wait) in pairs if wait > STALL_S}


def timeline_of(loader: Loader) -> Timeline | None:
    """Return a timeline of the rates, from the times that the loop logged."""
    builder, ranks = TimelineBuilder(), sorted(loader.ranks)
    together = list(zip(*(loader.ranks[rank] for rank in ranks), strict=False))
    for epoch, passes in enumerate(together):
        seconds = max(one.seconds for one in passes)
        count = max(min(int(seconds / 0.2), len(passes[0].waits) // 4, 400), 1)
        points = [Counter[str](samples=0) for _ in range(count)]
        for rank, one in enumerate(passes):
            each = one.samples / len(one.waits)
            for arrived in _arrivals(one):
                point = points[min(int(count * arrived / seconds), count - 1)]
                point.update({"samples": each, f"rank {rank}": each})
        for point in points:
            builder.add(epoch, seconds / count, point)
    return builder.timeline(len(ranks))


def _wait_share(passes: list[Pass]) -> float | None:
    waits = [wait for one in passes for wait in one.waits[1:]]
    steps = [step for one in passes for step in one.steps[1:]]
    return wait_share(sum(waits), len(waits), sum(steps), len(steps))


def _epoch(number: int, passes: tuple[Pass, ...]) -> Epoch:
    ranks = [
        Rank(
            rank=one.event["rank"],
            host=platform.node(),
            device="cuda" if one.event["cuda"] else "cpu",
            seconds=one.seconds,
            samples=one.samples,
            bytes_read=None,
            waits_s=[round(wait, 7) for wait in one.waits],
            utilization=None if (share := _wait_share([one])) is None else 1 - share,
            stalls=find_stalls(one.waits, _long_waits(one)),
        )
        for one in passes
    ]
    seconds, samples = max(r.seconds for r in ranks), sum(r.samples for r in ranks)
    unaudited: dict[str, Any] = dict.fromkeys(("planned", "missing", "duplicated"))
    unknown: dict[str, Any] = dict.fromkeys(("bytes_read", "retries", "cached_share"))
    return Epoch(
        repeat=0,
        epoch=number,
        seconds=seconds,
        samples=samples,
        batches=sum(len(one.waits) for one in passes),
        samples_per_s=samples / seconds,
        first_batch_s=max(one.waits[0] for one in passes),
        wait_s=percentiles([wait for rank in ranks for wait in rank.waits_s]),
        utilization=min((r.utilization for r in ranks if r.utilization), default=None),
        cache="unknown",
        audit=Audit(level="none", delivered=samples, skipped=0, **unaudited),
        skipped=[],
        ranks=ranks,
        stages={"step": sum(sum(one.steps) for one in passes)},
        stages_cpu={},
        counts={},
        **unknown,
    )
