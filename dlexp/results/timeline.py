"""The timeline of a run's timed seconds, in a bounded number of points."""

from collections import Counter
from collections.abc import Mapping

from dlexp.results.record import Record

MOST_POINTS = 400
Series = list[float | None]


class Timeline(Record):
    """Lists with one value for each point in time. The list of an unknown figure is empty."""

    end_s: list[float]
    """When each point ends. The time between epochs is left out."""
    epoch: list[int]
    samples_per_s: Series
    bytes_per_s: Series = []
    cpus: Series = []
    memory_bytes: Series = []
    reads_in_flight: Series = []
    read_latency_s: Series = []
    ready_batches: Series = []
    gpu_share: Series = []
    rank_samples_per_s: list[Series] = []


class TimelineBuilder:
    """Collects stretches of time as points, and merges neighbours once there are too many."""

    def __init__(self) -> None:
        self._points: list[tuple[int, Counter[str]]] = []
        self._shortest_s = 0.0

    def add(
        self,
        epoch: int,
        seconds: float,
        amounts: Mapping[str, float],
        levels: Mapping[str, float] = {},
    ) -> None:
        """Add a stretch.

        `amounts` are totals over it, and `levels` are values that held during it.
        """
        totals: Counter[str] = Counter()
        totals.update({"seconds": seconds, **amounts})
        for name, level in levels.items():
            totals.update({name: level * seconds, f"{name} known": seconds})
        if self._points and self._joins(self._points[-1], epoch, seconds):
            self._points[-1][1].update(totals)
        else:
            self._points.append((epoch, totals))
        if len(self._points) > MOST_POINTS:
            for (_, first), (_, second) in zip(self._points[::2], self._points[1::2], strict=False):
                first.update(second)
            del self._points[1::2]
            self._shortest_s = sum(point["seconds"] for _, point in self._points) / len(
                self._points
            )

    def _joins(self, last: tuple[int, Counter[str]], epoch: int, seconds: float) -> bool:
        """Return whether to merge a stretch into the last point.

        A very short one has no true rate.
        """
        is_a_rest = epoch == last[0] and seconds < 0.1
        return is_a_rest or last[1]["seconds"] < self._shortest_s

    def timeline(self, ranks: int = 1) -> Timeline | None:
        if not self._points:
            return None
        ends, reached = [], 0.0
        for _, point in self._points:
            ends.append(round(reached := reached + point["seconds"], 4))
        levels = ("memory_bytes", "reads_in_flight", "ready_batches", "gpu_share")
        return Timeline(
            end_s=ends,
            epoch=[epoch for epoch, _ in self._points],
            samples_per_s=self._series("samples", "seconds"),
            bytes_per_s=self._series("bytes", "seconds"),
            cpus=self._series("cpu_s", "seconds"),
            read_latency_s=self._series("read_s", "reads"),
            rank_samples_per_s=[
                self._series(f"rank {n}", "seconds") for n in range(ranks) if ranks > 1
            ],
            **{name: self._series(name, f"{name} known") for name in levels},
        )

    def _series(self, name: str, per: str) -> Series:
        if not any(name in point for _, point in self._points):
            return []
        return [float(f"{p[name] / p[per]:.4g}") if p[per] else None for _, p in self._points]
