"""Sample the ranks of this node from outside, for the timeline."""

import os
import time
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from dlexp.processes.gpus import gpu_share
from dlexp.processes.groups import family
from dlexp.results.timeline import Timeline, TimelineBuilder
from dlexp.tally import live

_EVERY_S = 0.2
_DUTY = 0.004  # the share of one core that sampling may take
_LIST_EVERY_S = 3  # finding a rank's processes means reading all the machine's
_MOST_RANKS = 16  # only this many ranks get a series of their own


class TimelineRecorder:
    """Builds the timeline.

    The supervisor calls `start` and `stop` around each epoch, and `sample_if_due` in between.
    """

    def __init__(self, folders: Sequence[Path], batch_size: int) -> None:
        """Take one folder for each rank, in which its processes keep their `tally.live` files."""
        self._folders, self._batch_size = folders, batch_size
        self._builder, self._epoch = TimelineBuilder(), -1
        self._ended: Counter[int] = Counter()
        """The counters of processes that are gone."""
        self._last: dict[str, float] = {}
        self._first_decoded = self._due = 0.0
        self._processes: list[psutil.Process] = []
        self._listed, self._counting = 0.0, set[str]()
        self._paid_until = self._counted_early_s = 0.0
        self.running = False

    @property
    def timeline(self) -> Timeline | None:
        return self._builder.timeline(min(len(self._folders), _MOST_RANKS))

    def start(self, pids: Sequence[int]) -> None:
        self._pids, self.running, self._epoch = pids, True, self._epoch + 1
        self._listed, self._paid_until = 0, time.monotonic() - _LIST_EVERY_S
        self._gpus = {gpu for folder in self._folders for gpu in live.gpus_named_in(folder)}
        gpu_share(self._gpus)  # the first call loads the driver
        self._last, totals = self._read([0] * len(pids))
        self._first_decoded, self._due = totals[live.DECODED], time.monotonic() + _EVERY_S

    def sample_if_due(self, samples: Sequence[int], memory_bytes: int | None) -> None:
        if time.monotonic() >= self._due:
            began = time.thread_time()
            self._sample(samples, memory_bytes)
            self._paid_until += (time.thread_time() - began) / _DUTY
            self._due = max(time.monotonic() + _EVERY_S, self._paid_until)

    def stop(self, samples: Sequence[int], memory_bytes: int | None) -> None:
        self._sample(samples, memory_bytes)
        self.running = False

    def _sample(self, samples: Sequence[int], memory_bytes: int | None) -> None:
        now, totals = self._read(samples)
        amounts = {name: max(value - self._last[name], 0) for name, value in now.items()}
        self._last, seconds = now, amounts.pop("clock")
        levels: dict[str, float | None] = {"memory_bytes": memory_bytes}
        levels["gpu_share"] = gpu_share(self._gpus)
        if totals[live.READS] or totals[live.IN_FLIGHT]:
            # The count of reads in flight shows a stuck read, and the sum of read times shows the
            # quick ones. A long read's time is added when it ends, so subtract what earlier samples
            # have counted of it.
            uncounted_s = amounts["read_s"] - self._counted_early_s
            in_flight = max(totals[live.IN_FLIGHT], uncounted_s / seconds)
            self._counted_early_s = in_flight * seconds - uncounted_s
            levels["reads_in_flight"] = in_flight
        else:
            amounts = {k: v for k, v in amounts.items() if k not in ("bytes", "reads", "read_s")}
        if totals[live.DECODED]:
            ready = totals[live.DECODED] - self._first_decoded - sum(samples)
            levels["ready_batches"] = max(ready, 0) // self._batch_size
        known = {name: level for name, level in levels.items() if level is not None}
        self._builder.add(self._epoch, seconds, amounts, known)

    def _read(self, samples: Sequence[int]) -> tuple[dict[str, float], Counter[int]]:
        """Return what adds up over time, and the sum of all processes' counters."""
        totals, cpu_s = self._counters(), 0.0
        if time.monotonic() > self._listed + _LIST_EVERY_S:
            self._processes = [process for pid in self._pids for process in family(pid)]
            self._listed = time.monotonic()
        for process in self._processes:
            with suppress(psutil.Error):
                cpu_s += sum(process.cpu_times()[:4])
        now = {"clock": time.monotonic(), "cpu_s": cpu_s, "samples": sum(samples)}
        now |= {"bytes": totals[live.BYTES], "reads": totals[live.READS]}
        now |= {f"rank {n}": count for n, count in enumerate(samples[:_MOST_RANKS])}
        return now | {"read_s": totals[live.READ_NS] / 1e9}, totals

    def _counters(self) -> Counter[int]:
        running: Counter[int] = Counter()
        for entry in (entry for folder in self._folders for entry in os.scandir(folder)):
            if entry.name.endswith(".counters"):
                if entry.name not in self._counting:  # a new worker
                    self._counting.add(entry.name)
                    self._listed = 0
                is_running = psutil.pid_exists(int(entry.name.partition("-")[0]))
                data = Path(entry).read_bytes().ljust(8 * live.COUNTERS, b"\0")
                (running if is_running else self._ended).update(dict(enumerate(array("q", data))))
                if not is_running:
                    os.unlink(entry)
                    self._counting.remove(entry.name)
        self._ended[live.IN_FLIGHT] = 0
        return running + self._ended
