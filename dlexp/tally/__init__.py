"""What a loader counts while it works."""

import ctypes
import math
import os
import resource
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import CLOCK_THREAD_CPUTIME_ID, perf_counter, thread_time
from typing import Any, NamedTuple

import numpy as np

from dlexp.tally import live

SLOW_S = 0.25
"""Work that takes longer is remembered, since it may explain a stall."""
_MOST_SLOW = 200
_STEPS = 50  # of the latency histogram for each factor of e, so each is 2% wide
_HEAVY_S = 0.0005  # of CPU in one lap; after less, handing the GIL over costs more than it saves
_clock_gettime, _Timespec = ctypes.CDLL(None).clock_gettime, ctypes.c_long * 2


def _thread_time_without_the_gil() -> float:
    """Asking for it makes Linux see that a thread's turn is over, and preempt it there and then.

    With the GIL in its hands, that would stop every other thread too.
    """
    _clock_gettime(CLOCK_THREAD_CPUTIME_ID, now := _Timespec())
    return float(now[0] + now[1] / 1e9)


def _scheduling() -> tuple[int, float] | None:
    """How often this thread has gone to sleep, and how long it has queued for a CPU. Linux only."""
    try:
        fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return None
    try:
        queued_ns = int(os.read(fd, 100).split()[1])
    finally:
        os.close(fd)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, queued_ns / 1e9


class Seen(NamedTuple):
    """How many samples a notice holds for, and the one with the lowest id."""

    samples: int
    first_id: int
    first: str

    def sentence(self, text: str, so_far: bool = False) -> str:
        """Return the notice for the user. Set `so_far` if the pass has more samples to come."""
        if so_far:
            return f"So far, {self.samples:,} {text} One is {self.first}."
        return f"{self.samples:,} {text} The first is {self.first}."


class Slow(NamedTuple):
    """A read or a stage that took long, by a clock that a machine's processes share."""

    start: float
    stop: float
    stage: str
    key: str = ""


def add_seen(notices: dict[str, Seen], text: str, more: Seen) -> None:
    if known := notices.get(text):
        more = Seen(known.samples + more.samples, *min(known[1:], more[1:]))
    notices[text] = more


@dataclass(slots=True)
class Tally:
    """Counters of one thread or one batch. They are not locked: merge them with `add`."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    cpu_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    blocked_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Of the stages that run a user's code."""
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    decoded_on: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    """Samples by node, where a loader spreads its work over a cluster."""
    bytes_read: int = 0
    requests: int = 0
    retries: int = 0
    server: str = ""
    """Who answered the latest read."""
    version: str | None = None
    """The version of the file that the latest read came from, if the store's reply told it."""
    server_bytes: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    latencies: defaultdict[tuple[str, int], int] = field(default_factory=lambda: defaultdict(int))
    """How many reads each server answered in each step of the histogram."""
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """Each skipped id, with the reason."""
    stacks: defaultdict[tuple[str, ...], float] = field(default_factory=lambda: defaultdict(float))
    """With `profile=true`, the seconds spent in each."""
    amounts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    """A graph's `edges`, `nodes`, `gather_bytes` and `cache_hits`; `tokens`, `audio_us`, `frames`,
    and the `padding` among `padded` values."""
    spans: defaultdict[str, list[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """When a stage was active, by a clock that a machine's processes share."""
    began: float = 0.0
    _wall: float = 0.0
    _cpu: float = 0.0
    _last_cpu_s: dict[str, float] = field(default_factory=dict)
    notices: dict[str, Seen] = field(default_factory=dict)
    """What `notice` was told."""
    slow: list[Slow] = field(default_factory=list)

    def start(self) -> None:
        """Start the stopwatch."""
        self._wall, self._cpu = perf_counter(), thread_time()
        self.began = self._wall

    def lap(self, stage: str, keep_span: bool = False) -> float:
        """Charge the time since `start` or the last lap to `stage`. Return its part off the CPU."""
        wall = perf_counter()
        heavy = self._last_cpu_s.get(stage, math.inf) > _HEAVY_S
        cpu = _thread_time_without_the_gil() if heavy else thread_time()
        self._last_cpu_s[stage] = cpu - self._cpu
        self.seconds[stage] += wall - self._wall
        self.cpu_seconds[stage] += cpu - self._cpu
        if keep_span:
            self.spans[stage].append((self._wall, wall))
        if wall - self._wall > SLOW_S:
            self._add_slow([Slow(self._wall, wall, stage)])
        if trace := live.tracer():
            trace(stage, self._wall, wall)
        waited = wall - self._wall - (cpu - self._cpu)
        self._wall, self._cpu = wall, cpu
        return waited

    @contextmanager
    def own_code(self, stage: str) -> Iterator[None]:
        """Charge a user's code to `stage`, and find how long it was blocked.

        On a busy machine, code that only computes is off the CPU for much of its time too.
        """
        before = _scheduling()
        self.start()
        yield
        blocked = self.lap(stage)
        if before and (after := _scheduling()):
            blocked = blocked - (after[1] - before[1]) if after[0] > before[0] else 0
        self.blocked_seconds[stage] += max(blocked, 0)

    def notice(self, text: str, sample: int, name: str, count: int = 1) -> None:
        """Warn of a sample that is delivered. `text` follows a count: "file(s) have ..."."""
        add_seen(self.notices, text, Seen(count, sample, name))

    def take_remarks(self) -> "Tally":
        """Move the notices and skipped samples into a new tally, to be sent with their batch."""
        remarks = Tally(skipped=self.skipped, notices=self.notices)
        self.skipped, self.notices = [], {}
        return remarks

    def active_s(self, stage: str) -> float | None:
        """How long at least one thread was in the stage."""
        total, reached = 0.0, -math.inf
        for start, stop in sorted(self.spans.get(stage, ())):
            total, reached = total + max(stop - max(start, reached), 0), max(reached, stop)
        return total or None

    def _add_slow(self, more: list[Slow]) -> None:
        self.slow += more
        if len(self.slow) > 2 * _MOST_SLOW:
            self.slow = sorted(self.slow, key=lambda one: one.start - one.stop)[:_MOST_SLOW]

    def count_read(self, size: int, seconds: float, key: str = "", start: float = 0) -> None:
        """Count one read. With its `start`, it also goes into the trace and can explain a stall."""
        live.count_reads(1, size, seconds)
        if start and seconds > SLOW_S:
            self._add_slow([Slow(start, start + seconds, "read", key)])
        if start and (trace := live.tracer()):
            trace("request", start, start + seconds, key)
        self.bytes_read += size
        self.server_bytes[self.server] += size
        self.latencies[self.server, round(math.log(max(seconds, 1e-7)) * _STEPS)] += 1

    def count_reads(self, size: int, seconds: np.ndarray[Any, Any]) -> None:
        """Count many reads of one size."""
        live.count_reads(len(seconds), size * len(seconds), float(seconds.sum()))
        self.bytes_read += size * len(seconds)
        self.server_bytes[self.server] += size * len(seconds)
        steps = Counter((np.log(seconds + 1e-7) * _STEPS).round().astype(int).tolist())
        for step, count in steps.items():
            self.latencies[self.server, step] += count

    def histogram(self, server: str) -> dict[str, int]:
        """A server's reads, by their latency in seconds."""
        steps = sorted((step, n) for (name, step), n in self.latencies.items() if name == server)
        return {f"{math.exp(step / _STEPS):.4g}": count for step, count in steps}

    def add(self, other: "Tally") -> None:
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        for stage, seconds in other.cpu_seconds.items():
            self.cpu_seconds[stage] += seconds
        for stage, seconds in other.blocked_seconds.items():
            self.blocked_seconds[stage] += seconds
        for name, count in other.counts.items():
            self.counts[name] += count
        for name, count in other.decoded_on.items():
            self.decoded_on[name] += count
        for name, size in other.server_bytes.items():
            self.server_bytes[name] += size
        for place, count in other.latencies.items():
            self.latencies[place] += count
        for stack, seconds in other.stacks.items():
            self.stacks[stack] += seconds
        for name, amount in other.amounts.items():
            self.amounts[name] += amount
        for stage, spans in other.spans.items():
            self.spans[stage] += spans
        for text, seen in other.notices.items():
            add_seen(self.notices, text, seen)
        self.bytes_read += other.bytes_read
        self.requests += other.requests
        self.retries += other.retries
        self.skipped += other.skipped
        self._add_slow(other.slow)
