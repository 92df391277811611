"""The timeline as line charts. Coordinates are in percent."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from dlexp.display.tables import number
from dlexp.results.schema import Result
from dlexp.results.timeline import Series

_PANELS = {
    "samples_per_s": ("samples/s", 1),
    "bytes_per_s": ("MB/s read", 1e-6),
    "read_latency_s": ("ms a read", 1e3),
    "reads_in_flight": ("reads in flight", 1),
    "ready_batches": ("ready batches", 1),
    "cpus": ("cores in use", 1),
    "memory_bytes": ("memory, MB", 1e-6),
    "gpu_share": ("GPU use, %", 100),
}


class Panel(NamedTuple):
    """One figure over time. `top` is the label of its highest value."""

    title: str
    top: str
    paths: list[str]
    """One SVG path for each line."""


class Chart(NamedTuple):
    """The panels of one job's timeline."""

    name: str
    seconds: str
    panels: list[Panel]
    epochs: list[float]
    """The horizontal position at which each epoch after the first begins."""
    stalls: list[tuple[float, float]]
    """The start and the width of each stall."""


def timeline(result: Result) -> Chart | None:
    if not (found := result.timeline):
        return None
    total = found.end_s[-1] or 1
    edges = [100 * end / total for end in (0, *found.end_s)]
    lines = [(title, scale, [getattr(found, name)]) for name, (title, scale) in _PANELS.items()]
    lines.insert(1, ("samples/s of each rank", 1, found.rank_samples_per_s))
    panels = []
    for title, scale, several in lines:
        if known := [value for series in several for value in series if value is not None]:
            top = max(known)
            panels.append(
                Panel(title, number(top, scale), [_steps(s, edges, top) for s in several])
            )
    starts = {epoch: edges[found.epoch.index(epoch)] for epoch in found.epoch}
    last = [epoch for epoch in result.epochs if epoch.repeat == result.epochs[-1].repeat]
    stalls = [
        (starts[epoch.epoch] + 100 * stall.at_s / total, 100 * stall.seconds / total)
        for epoch in last
        if epoch.epoch in starts
        for rank in epoch.ranks
        for stall in rank.stalls
    ]
    return Chart(result.name, number(total), panels, [*starts.values()][1:][:50], stalls)


def _steps(series: Series, edges: Sequence[float], top: float) -> str:
    """Return an SVG path that holds each value for its stretch, with gaps for unknown ones."""
    path, drawing = [], False
    for value, (start, stop) in zip(series, pairwise(edges), strict=True):
        if value is not None:
            height = f"{98 - 94 * value / (top or 1):.1f}"
            path.append(f"V{height}H{stop:.2f}" if drawing else f"M{start:.2f} {height}H{stop:.2f}")
        drawing = value is not None
    return "".join(path)
