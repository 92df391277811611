"""Publish counters and trace events while a rank runs, for the timeline and the trace.

Each process memory-maps files of its own in its rank's folder. The supervisor can therefore read
them at any time, a write costs no system call, and a killed worker loses nothing.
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
    """One span in the trace. Its times come from `perf_counter`, and `thread` is the OS's id."""

    start: float
    stop: float
    thread: int
    name: str
    thread_name: str
    detail: str


def _mapped(suffix: str, size: int) -> mmap.mmap | None:
    """Create and map a file in the rank's folder. Return None outside a run, or on an error.

    The file is filled with zeros first, because writing to a sparse mapping on a full disk would
    crash the process.
    """
    with suppress(KeyError, OSError):
        name = f"{os.getpid()}-{time.time_ns()}{suffix}"
        with Path(os.environ[FOLDER_VARIABLE], name).open("w+b") as file:
            file.write(bytes(size))
            file.flush()
            return mmap.mmap(file.fileno(), size)
    return None


@cache
def counters() -> MutableSequence[int]:
    """Return this process's live totals, indexed by `IN_FLIGHT`, `READS` and the other constants.

    Outside a measured run, they are in private memory that nobody reads.
    """
    memory = _mapped(".counters", 8 * COUNTERS) or bytearray(8 * COUNTERS)
    return cast(MutableSequence[int], memoryview(memory).cast("q"))


def count_reads(reads: int, size: int, seconds: float) -> None:
    """Add a number of reads, their total bytes and their total latency to the live totals."""
    totals = counters()
    totals[READS] += reads
    totals[BYTES] += size
    totals[READ_NS] += int(seconds * 1e9)


def name_gpu(uuid: str) -> None:
    """Tell the supervisor that this rank runs on the GPU with this UUID."""
    with suppress(OSError):
        Path(os.environ[FOLDER_VARIABLE], f"{uuid}.gpu").touch()


def gpus_named_in(folder: Path) -> list[str]:
    """Return the UUIDs that the rank with this folder has passed to `name_gpu`."""
    return [file.stem for file in folder.glob("*.gpu")]


class Tracer:
    """Records the first `most` trace events of this process in memory-mapped files."""

    def __init__(self, most: int) -> None:
        self._left, self._lock = most, threading.Lock()
        self._block: mmap.mmap | None = None
        self._at = _BLOCK

    def __call__(self, name: str, start: float, stop: float, detail: str = "") -> None:
        """Record a span of the calling thread.

        Args:
            name: The stage. The first 16 bytes are kept.
            start: When it began, by `perf_counter`, which all processes of a machine share.
            stop: When it ended.
            detail: Further text, such as a file's key. The last 64 bytes are kept.
        """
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
    """Return this process's tracer, or None if the run is not being traced."""
    most = int(os.environ.get(TRACE_VARIABLE, 0))
    return Tracer(most) if most else None


def events_in(file: Path) -> Iterator[Event]:
    """Yield the events that a `Tracer` wrote to the file."""
    for start, stop, thread, *texts in _EVENT.iter_unpack(file.read_bytes()):
        if stop:
            yield Event(
                start, stop, thread, *(t.rstrip(b"\0").decode(errors="replace") for t in texts)
            )


os.register_at_fork(after_in_child=counters.cache_clear)
os.register_at_fork(after_in_child=tracer.cache_clear)
