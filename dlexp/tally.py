"""What a loader counts while it works."""

from collections import defaultdict
from dataclasses import dataclass, field
from time import perf_counter, thread_time


@dataclass(slots=True)
class Tally:
    """Counters of one thread or one batch. They are not locked: merge them with `add`."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    cpu_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    bytes_read: int = 0
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """Each skipped id, with the reason."""
    _wall: float = 0.0
    _cpu: float = 0.0

    def start(self) -> None:
        """Start the stopwatch."""
        self._wall, self._cpu = perf_counter(), thread_time()

    def lap(self, stage: str) -> None:
        """Charge the time since `start`, or since the last lap, to `stage`."""
        wall, cpu = perf_counter(), thread_time()
        self.seconds[stage] += wall - self._wall
        self.cpu_seconds[stage] += cpu - self._cpu
        self._wall, self._cpu = wall, cpu

    def add(self, other: "Tally") -> None:
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        for stage, seconds in other.cpu_seconds.items():
            self.cpu_seconds[stage] += seconds
        for name, count in other.counts.items():
            self.counts[name] += count
        self.bytes_read += other.bytes_read
        self.skipped += other.skipped
