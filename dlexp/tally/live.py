"""What a rank's processes show of their work while it goes on, for the timeline and the trace.

Each process maps files of its own in its rank's folder. So the supervisor reads them unasked,
writing costs no system call, and a worker that is killed has lost nothing.
"""

import mmap
import os
import struct
import threading
import time
from collections.abc import Iterator, MutableSequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

FOLDER_VARIABLE, TRACE_VARIABLE = "DLEXP_LIVE", "DLEXP_TRACE_EVENTS"
IN_FLIGHT, READS, BYTES, READ_NS, DECODED = range(COUNTERS := 5)
_EVENT = struct.Struct("<ddq16s24s64s")
_BLOCK = 1 << 20


class Event(NamedTuple):
    start: float
    stop: float
    thread: int
    name: str
    thread_name: str
    detail: str


def _mapped(suffix: str, size: int) -> mmap.mmap | None:
    """Return a new file's memory. It is written first: a mapping would crash on a full disk."""
    with suppress(KeyError, OSError):
        name = f"{os.getpid()}-{time.time_ns()}{suffix}"
        with Path(os.environ[FOLDER_VARIABLE], name).open("w+b") as file:
            file.write(bytes(size))
            file.flush()
            return mmap.mmap(file.fileno(), size)
    return None


@cache
def counters() -> MutableSequence[int]:
    """Return this process's totals. Outside a run nobody reads them."""
    memory = _mapped(".counters", 8 * COUNTERS) or bytearray(8 * COUNTERS)
    return cast(MutableSequence[int], memoryview(memory).cast("q"))


def count_reads(reads: int, size: int, seconds: float) -> None:
    totals = counters()
    totals[READS] += reads
    totals[BYTES] += size
    totals[READ_NS] += int(seconds * 1e9)


def name_gpu(uuid: str) -> None:
    """Tell the supervisor that this rank runs on the GPU with this UUID."""
    with suppress(OSError):
        Path(os.environ[FOLDER_VARIABLE], f"{uuid}.gpu").touch()


def gpus_named_in(folder: Path) -> list[str]:
    """Return the UUIDs that a rank has passed to `name_gpu`."""
    return [file.stem for file in folder.glob("*.gpu")]


class Tracer:
    """Keeps this process's first `most` events."""

    def __init__(self, most: int) -> None:
        self._left, self._lock = most, threading.Lock()
        self._block: mmap.mmap | None = None
        self._at = _BLOCK

    def __call__(self, name: str, start: float, stop: float, detail: str = "") -> None:
        """Record a span of this thread. Times are `perf_counter`'s, which processes share."""
        thread = threading.current_thread()
        texts = name.encode(), thread.name.encode(), detail.encode(errors="replace")[-64:]
        with self._lock:
            if self._left and self._at == _BLOCK:
                self._block, self._at = _mapped(".events", _BLOCK), 0
            if self._left and self._block:
                _EVENT.pack_into(self._block, self._at, start, stop, thread.native_id, *texts)
                self._at, self._left = self._at + _EVENT.size, self._left - 1


@cache
def tracer() -> Tracer | None:
    most = int(os.environ.get(TRACE_VARIABLE, 0))
    return Tracer(most) if most else None


def events_in(file: Path) -> Iterator[Event]:
    for start, stop, thread, *texts in _EVENT.iter_unpack(file.read_bytes()):
        if stop:
            yield Event(
                start, stop, thread, *(t.rstrip(b"\0").decode(errors="replace") for t in texts)
            )


os.register_at_fork(after_in_child=counters.cache_clear)
os.register_at_fork(after_in_child=tracer.cache_clear)
