"""Merge the events of all processes into trace.json, in the format that Perfetto reads."""

import heapq
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dlexp.errors import writing
from dlexp.runtime.secrets import redact
from dlexp.tally import live

FILE_NAME = "trace.json"
EVENT_BYTES = 60
"""A lower bound on the bytes that one event takes in trace.json."""


def _of_process(files: list[Path], rank: int) -> Iterator[tuple[float, int, int, live.Event]]:
    """Return one process's events as `(stop, rank, process id, event)`, for merging by time."""
    process = int(files[0].name.partition("-")[0])
    return ((e.stop, rank, process, e) for file in files for e in live.events_in(file))


def write_trace(folders: Sequence[Path], target: Path, most_bytes: float) -> str | None:
    """Write the earliest events that fit. Return a note for the user if any were left out.

    Args:
        folders: The folder of each rank's `live` files, in the order of the ranks.
        target: The file to write.
        most_bytes: The limit on that file's size.
    """
    files: dict[tuple[int, str], list[Path]] = {}
    for rank, folder in enumerate(folders):
        for file in sorted(folder.glob("*.events")):
            files.setdefault((rank, file.name.partition("-")[0]), []).append(file)
    events = heapq.merge(*(_of_process(own, rank) for (rank, _), own in files.items()))
    origin = min((e.start for own in files.values() for e in live.events_in(own[0])), default=0)
    named: set[tuple[int, int | None]] = set()
    note, size = None, 0
    with writing(target), target.open("w") as trace:
        trace.write('{"displayTimeUnit":"ms","traceEvents":[')
        for stop, rank, process, event in events:
            entries = [*_names(named, rank, process, event), _span(process, event, origin)]
            text = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
            if size + len(text) + 100 > most_bytes:
                note = f"{FILE_NAME} ends after {stop - origin:.1f} s, at trace_mb."
                break
            size += trace.write(f",\n{text}" if size else text)
        trace.write("]}\n")
    return note


def _names(named: set[Any], rank: int, process: int, event: live.Event) -> Iterator[dict[str, Any]]:
    """Yield the metadata events that name this process and thread, unless already `named`."""
    names = {None: f"rank {rank}, process {process}", event.thread: event.thread_name}
    for thread, name in names.items():
        if (process, thread) not in named:
            named.add((process, thread))
            kind = "thread_name" if thread else "process_name"
            yield {
                "ph": "M",
                "name": kind,
                "pid": process,
                "tid": thread or 0,
                "args": {"name": name},
            }


def _span(process: int, event: live.Event, origin: float) -> dict[str, Any]:
    start, stop = (round(1e6 * (time - origin)) for time in (event.start, event.stop))
    span = {"ph": "X", "name": event.name, "pid": process, "tid": event.thread}
    span |= {"ts": start, "dur": stop - start}
    return span | {"args": {"key": redact(event.detail)}} if event.detail else span
