"""The figures behind each chart of the report. Lengths are in percent of the chart's width."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dlexp.results.ranks import rank_rows
from dlexp.results.schema import Result
from dlexp.results.statistics import steady

UNSET = "(none)"


class Bar(NamedTuple):
    """One bar. `low` and `high` are the ends of its interval, in the units of `length`."""

    label: str
    value: float | None
    length: float
    low: float | None = None
    high: float | None = None


def _rate(result: Result) -> float:
    return result.summary.samples_per_s or 0


def settings(result: Result) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in result.overrides)


def _values(results: Iterable[Result], key: str) -> list[str]:
    def order(text: str) -> tuple[float, str]:
        return (float(text) if text.isascii() and text.replace(".", "", 1).isdigit() else -1), text

    return sorted({settings(result).get(key, UNSET) for result in results}, key=order)


def swept(results: Sequence[Result]) -> list[str]:
    """Return the keys that have different values among the jobs."""
    keys = dict.fromkeys(key for result in results for key in settings(result))
    return [key for key in keys if len(set(_values(results, key)) - {UNSET}) > 1]


def bars(results: Sequence[Result], labels: Sequence[str] = (), top: float = 0) -> list[Bar]:
    """Return a bar for each job's rate. The rate `top` fills the chart's width."""
    top = top or _top(results)
    found = []
    for at, result in enumerate(results):
        ends = [min(100 * end / top, 100) for end in result.summary.samples_per_s_interval or ()]
        label = labels[at] if labels else result.name
        found.append(Bar(label, _rate(result), 100 * _rate(result) / top, *ends))
    return found


def _top(results: Sequence[Result]) -> float:
    """Return the rate that fills the width.

    A very wide interval is cut off, to keep bars readable.
    """
    fastest = max(map(_rate, results), default=1)
    ends = [end for r in results for end in r.summary.samples_per_s_interval or ()]
    return min(max([fastest, *ends]), 1.3 * fastest)


def plain_bars(values: Iterable[tuple[str, float | None]]) -> list[Bar]:
    """Return a bar for each value that is known."""
    known = [(label, value) for label, value in values if value is not None]
    top = max((value for _, value in known), default=0) or 1
    return [Bar(label, value, 100 * value / top) for label, value in known]


def reads(results: Sequence[Result]) -> list[tuple[str, list[Bar]]]:
    """Return each job's read latencies in milliseconds, on one scale, beside its hit rate."""
    timed = [(result, times) for result in results if (times := result.summary.read_latency_s)]
    top = max((times.p99 for _, times in timed), default=1)
    found = []
    for result, times in timed:
        facts = [result.name, f"page cache {steady(result.epochs)[-1].cache}"]
        if (hits := result.summary.store_hit_rate) is not None:
            facts.append(f"{hits:.0%} hits in the store's cache")
        own = [
            # The maximum gets no bar, because it would dwarf the others.
            Bar(name, 1e3 * time, 0 if name == "max" else 100 * time / top)
            for name, time in times
            if time
        ]
        found.append((", ".join(facts), own))
    return found


def scaling(results: Sequence[Result]) -> list[tuple[str, list[Bar]]]:
    """Return the rate for each number of workers, among jobs that are otherwise alike."""
    key, keys = "loader.workers", swept(results)
    if len(results) == 1 and results[0].verdict and (own := results[0].verdict.own_code):
        counts = sorted(own.scaling, key=int)
        return [("your code", plain_bars((f"{n} workers", own.scaling[n]) for n in counts))]
    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for value in _values(results, key) if key in keys else ():
        for result in (r for r in results if settings(r).get(key) == value):
            held = (f"{k}={v}" for k, v in settings(result).items() if k in keys and k != key)
            groups[" ".join(held)].append(result)
    if len(groups) == 1 and len(keys) == 1 and len(results) < 3:
        return []  # the ranking says as much
    return [
        (name, bars(group, [f"{settings(r)[key]} workers" for r in group], _top(results)))
        for name, group in groups.items()
        if len(group) > 1
    ]


def ceilings(result: Result) -> list[Bar]:
    """Return the bars of `explain`: each stage alone, the whole job, and each suggestion."""
    if not (verdict := result.verdict):
        return []
    rates = [
        (f"{stage} alone" + ", the bottleneck" * (stage == verdict.bottleneck), rate)
        for stage, rate in verdict.ceilings.items()
    ]
    rates.append(("everything together", verdict.samples_per_s))
    rates += [(f"with {' '.join(one.overrides)}", one.samples_per_s) for one in verdict.suggestions]
    return plain_bars(rates)


def ranks(results: Sequence[Result]) -> list[tuple[str, list[Bar]]]:
    """Return each rank's own seconds for an epoch, without its wait for the others."""
    found = []
    for result in results:
        if result.epochs and len(result.epochs[0].ranks) > 1:
            times = [
                (
                    f"rank {row.rank} on {row.host}" + ", straggles" * row.straggler,
                    row.seconds - (row.barrier_s or 0),
                )
                for row in rank_rows(result)
            ]
            found.append((result.name, plain_bars(times)))
    return found


def cpu(results: Sequence[Result]) -> dict[str, Any]:
    """Return each job's CPU seconds for a sample, by stage, on one scale."""
    jobs = []
    for result in results:
        if whole := result.summary.cpu_s_per_sample:
            parts = {s: t for s, t in result.summary.stage_cpu_s_per_sample.items() if t}
            jobs.append(
                (result.name, whole, parts | {"other": max(whole - sum(parts.values()), 0)})
            )
    top = max((sum(parts.values()) for *_, parts in jobs), default=1)
    rows = [
        (name, whole, [Bar(stage, time, 100 * time / top) for stage, time in parts.items()])
        for name, whole, parts in jobs
    ]
    return {"names": list(dict.fromkeys(s for *_, parts in jobs for s in parts)), "rows": rows}
