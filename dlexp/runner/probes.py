"""Short trials of a whole pipeline or of one stage, for `explain` and `tune`."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from dlexp.contracts import (
    WHOLE,
    Allocate,
    Batch,
    Bytes,
    Experiment,
    Opaque,
    Picked,
    Place,
    Port,
    Ranges,
    Read,
    Rows,
    Scope,
    Source,
    Store,
    Task,
    Work,
)
from dlexp.errors import SampleError
from dlexp.index import Index
from dlexp.memory import page_aligned
from dlexp.runner.plan import Plan
from dlexp.runner.rig import Opening, Rig
from dlexp.runner.setup_time import SetupTime
from dlexp.tally import Tally

_AT_ONCE = 16
_HELD_BYTES, _HELD_TASKS, _HOLDING_S = 64e6, 256, 0.7
_MOST_REPEATS = 200
_STREAMED_READ = 8 << 20


@dataclass(frozen=True)
class _Undecoded:
    source: Source
    sample_bytes: int | None = 8

    @property
    def divisible(self) -> bool:
        return getattr(self.source, "divisible", False)

    def reads(self, task: Task) -> Sequence[Read]:
        return self.source.reads(task)

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        return {"id": task.ids.copy() if isinstance(task, Picked) else np.arange(*task)}

    stream_parts = 1

    def stream(
        self, task: Task, part: int, parts: int, fetch: Callable[[Read], Bytes]
    ) -> Iterator[Rows]:
        """It reads as large a share of the bytes as the task has of its block's rows."""
        starts, stops = self.source.blocks()
        block = starts.searchsorted(task.start, "right") - 1
        share = (task.stop - task.start) / (stops[block] - starts[block])
        for key, offset, length, _ in self.reads(task):
            stop = offset + math.ceil(length * share)
            for start in range(offset, stop, _STREAMED_READ):
                fetch(Read(key, start, min(_STREAMED_READ, stop - start)))
                yield {"id": np.arange(0)}
        yield {"id": task.ids.copy() if isinstance(task, Picked) else np.arange(*task)}


class _Held(Store):
    """Answers some reads from memory."""

    def __init__(self, store: Store) -> None:
        self._place, self._folder = store.where(), store.local_path("")
        self.data: dict[tuple[str, int], bytearray | SampleError] = {}

    def hold(self, store: Store, read: Read) -> int:
        try:
            whole = read.length == WHOLE
            data = store.read_whole(read.key, page_aligned, Tally()) if whole else store.read(read)
        except SampleError as error:
            self.data[read[:2]] = error
            return 0
        self.data[read[:2]] = bytearray(data)
        return len(data)

    def where(self, key: str = "") -> str:
        return f"{self._place}/{key}"

    def local_path(self, key: str) -> str | None:
        """So that a loader works as it does on the real store. Nothing is read from there."""
        return self._folder and f"{self._folder}/{key}"

    def list(self, ignore: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        return iter(())

    def read(self, read: Read, into: memoryview | None = None, tally: Tally | None = None) -> Bytes:
        start = read.offset
        if read[:2] not in self.data:  # a streamed task asks for parts of its reads
            start = max(at for key, at in self.data if key == read.key and at < read.offset)
        if isinstance(data := self.data[read.key, start], SampleError):
            raise data
        rest = memoryview(data)[read.offset - start :]
        return rest if read.length == WHOLE else rest[: read.length]

    def read_whole(self, key: str, memory: Allocate, tally: Tally) -> Bytes:
        return self.read(Read(key, 0, WHOLE))


def _window(ranges: Ranges, first: int, rows: int) -> Ranges:
    """Up to `rows` rows, from the block that holds row `first`, going round the end."""
    if not ranges.rows:
        return ranges
    block = int((ranges.stops - ranges.starts).cumsum().searchsorted(first % ranges.rows, "right"))
    return Ranges(*(np.roll(edge, -block) for edge in ranges)).cut(0, rows)


class ProbeRig(Rig):
    """Epoch 0 only warms up. Each epoch starts where the last one stopped reading."""

    def __init__(
        self,
        experiment: Experiment,
        store: Store,
        index: Index,
        port: Port,
        opening: Opening,
        place: Place,
    ) -> None:
        assert experiment.probe is not None
        self._probe, self._place = experiment.probe, place
        self._at = self._probe.first
        self._last: Plan | None = None
        self._held: Ranges | None = None
        self._ready: Batch | None = None
        self.setup = SetupTime(experiment.loader.workers)
        super().__init__(experiment, store, index, port, opening)
        if self._probe.stage in ("transfer", "step"):
            self._ready = self._one_batch()
            self.audit = "none"

    def _share(self, rows: int) -> Ranges:
        ranges = super().plan(0, self._place.rank, self._place.world).ranges
        return _window(ranges, self._at, rows)

    def adapt(self, work: Work) -> Work:
        if self._probe.stage == "read":
            undecoded: Any = _Undecoded(work.source)
            return replace(work, source=undecoded, window=0)
        if self._probe.stage == "decode":
            return replace(work, store=self._hold(), delay_s=0, versions={})
        return work

    def _hold(self) -> Store:
        store, size, end = _Held(self.store), 0, time.monotonic() + _HOLDING_S
        tasks, held = iter(Plan(self._share(self.blocks.rows), self.source, 1)), list[Task]()
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            while size < _HELD_BYTES and len(held) < _HELD_TASKS and time.monotonic() < end:
                # Two at first, since nothing is known of their size.
                more = list(islice(tasks, min(2 * len(held) or 2, _AT_ONCE)))
                if not more:
                    break
                reads = [read for task in more for read in self.source.reads(task)]
                size += sum(pool.map(lambda read: store.hold(self.store, read), reads))
                held += more
        self._held = Ranges(*np.array(held, np.int64).reshape(-1, 2).T)
        return store

    def _one_batch(self) -> Batch | None:
        size = self.experiment.loader.batch_size
        plan = Plan(self.blocks if self.streams else self._share(size), self.source, size)
        with closing(self.feed.batches(0, plan, Tally())) as batches:
            first = list(islice(batches, 1))
        self.feed.close()
        if self._probe.stage == "step":
            first = list(self.port.feed(iter(first), Tally(), self.finish))
        return first[0] if first else None

    def plan(self, epoch: int, rank: int = 0, world: int = 1, auto_tail: str = "keep") -> Plan:
        size = self.experiment.loader.batch_size
        if self.streams:
            return Plan(self.blocks, self.source, size, rank=rank)
        self._at += self._last.rows if self._last else 0
        ranges = self._share(rows := self._probe.rows if epoch else self._probe.warm_up_rows)
        if self._held is not None and self._held.rows:
            times = math.ceil(ranges.rows / self._held.rows)
            ranges = Ranges(*(np.tile(edge, times) for edge in self._held)).cut(0, rows)
        self._last = Plan(ranges, self.source, size)
        return self._last

    def load(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        batches = self.feed.batches(epoch, plan, tally)
        if epoch and isinstance(self.source, Opaque):
            self.setup = SetupTime(self.experiment.loader.workers)
            return self.setup.watch(batches, plan, tally)
        return batches

    def deliver(self, epoch: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        if self._probe.stage == "whole":
            return super().deliver(epoch, plan, tally)
        if self._probe.stage in ("transfer", "step"):
            return self._again(_MOST_REPEATS if epoch else 1, plan, tally)
        return self.load(epoch, plan, tally)

    def _again(self, most: int, plan: Plan, tally: Tally) -> Generator[Batch, None, None]:
        def copies() -> Iterator[Batch]:
            for _ in range(most if self._ready else 0):
                yield dict(self._ready or {})
                if plan.overdue():
                    return

        moving = self._probe.stage == "transfer"
        yield from self.port.feed(copies(), tally, self.finish) if moving else copies()
