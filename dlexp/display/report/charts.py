"""The figures behind each chart of the report. Lengths are in percent of the chart's width."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from dlexp.results.schema import Result
from dlexp.results.statistics import steady

UNSET = "(none)"


class Bar(NamedTuple):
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
    keys = dict.fromkeys(key for result in results for key in settings(result))
    return [key for key in keys if len(set(_values(results, key)) - {UNSET}) > 1]


def bars(results: Sequence[Result], labels: Sequence[str] = (), top: float = 0) -> list[Bar]:
    top = top or _top(results)
    found = []
    for at, result in enumerate(results):
        ends = [min(100 * end / top, 100) for end in result.summary.samples_per_s_interval or ()]
        label = labels[at] if labels else result.name
        found.append(Bar(label, _rate(result), 100 * _rate(result) / top, *ends))
    return found


def _top(results: Sequence[Result]) -> float:
    """A very wide interval runs off the chart, and does not shrink every bar."""
    fastest = max(map(_rate, results), default=1)
    ends = [end for r in results for end in r.summary.samples_per_s_interval or ()]
    return min(max([fastest, *ends]), 1.3 * fastest)


def by_setting(results: Sequence[Result], keys: Sequence[str]) -> dict[str, dict[str, list[Bar]]]:
    """For each key, its values side by side wherever the other keys are held still."""
    charts = {}
    for key in keys:
        groups: defaultdict[str, list[Result]] = defaultdict(list)
        for value in _values(results, key):
            for result in (r for r in results if settings(r).get(key) == value):
                held = (f"{k}={v}" for k, v in settings(result).items() if k in keys and k != key)
                groups[" ".join(held)].append(result)
        charts[key] = {
            name: bars(group, [settings(result)[key] for result in group], _top(results))
            for name, group in groups.items()
        }
    return charts


def heat_map(results: Sequence[Result], keys: Sequence[str]) -> dict[str, Any] | None:
    """Of the two keys with most values. Each cell has its fastest job."""
    if len(keys) < 2 or not results:
        return None
    across, down = sorted(keys, key=lambda key: -len(_values(results, key)))[:2]
    best: dict[tuple[str, ...], float] = {}
    for result in sorted(results, key=_rate):
        best[tuple(settings(result).get(key, UNSET) for key in (down, across))] = _rate(result)
    columns, top = _values(results, across), max(best.values())
    rows = {
        row: [Bar(c, best.get((row, c)), best.get((row, c), 0) / top) for c in columns]
        for row in _values(results, down)
    }
    return {"across": across, "down": down, "columns": columns, "rows": rows, "more": len(keys) > 2}


def stages(results: Sequence[Result]) -> dict[str, Any]:
    times = [{s: t for s, t in r.summary.stage_s_per_sample.items() if t} for r in results]
    names = list(dict.fromkeys(stage for job in times for stage in job))
    rows = [
        (
            result.name,
            sum(job.values()) or None,
            [Bar(s, t, 100 * t / sum(job.values())) for s, t in job.items()],
        )
        for result, job in zip(results, times, strict=True)
    ]
    return {"names": names, "rows": rows}


def epochs(results: Sequence[Result]) -> list[tuple[str, list[Bar]]]:
    firsts = [fmean(e.samples_per_s for e in r.epochs if not e.epoch) for r in results]
    top = max([*firsts, *map(_rate, results), 1e-9])
    found = []
    for result, first in zip(results, firsts, strict=True):
        later = _rate(result) if steady(result.epochs)[0].epoch else None
        pair = [
            Bar("first", first, 100 * first / top),
            Bar("later", later, 100 * (later or 0) / top),
        ]
        found.append((result.name, pair))
    return found


def remarks(results: Sequence[Result]) -> dict[str, list[str]]:
    """Each with its jobs, unless it holds for all."""
    jobs = defaultdict(list)
    for result in results:
        for text in (*result.warnings, *result.notes):
            jobs[text].append(result.name)
    return {text: names if len(names) < len(results) else [] for text, names in jobs.items()}
