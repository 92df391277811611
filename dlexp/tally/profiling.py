"""Sample the call stacks of all loading threads and processes, and merge them in one profile."""

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dlexp.errors import writing
from dlexp.tally import Tally

FILE_NAME = "profile.html"
_INTERVAL_S = 0.002
_CALLER = "dlexp/runtime/user_code.py"
_thread = threading.local()


def _stop_inherited() -> None:
    """Stop the profiler that a forked child inherited from its parent's thread."""
    if profiler := vars(_thread).pop("profiler", None):
        profiler.stop()


os.register_at_fork(after_in_child=_stop_inherited)


@contextmanager
def sampled(enabled: bool, role: str, tally: Tally) -> Iterator[None]:
    """Profile the calling thread during the block, unless an enclosing block already does.

    Args:
        enabled: Whether to profile at all.
        role: The label of this thread's stacks in the profile.
        tally: Receives the seconds of each stack.
    """
    if not enabled or hasattr(_thread, "profiler"):
        yield
        return
    from pyinstrument import Profiler

    profiler = _thread.profiler = Profiler(_INTERVAL_S, async_mode="disabled")
    profiler.start()
    try:
        yield
    finally:
        del _thread.profiler
        session = profiler.stop()
        # Drop the frames above the caller, which only show how the thread was started.
        outer = len(session.start_call_stack) - 3
        for stack, seconds in session.frame_records:
            tally.stacks[(f"{role}\0<thread>\0{0}", *stack[outer:])] += seconds


def costliest(stacks: Iterable[tuple[Sequence[str], float]]) -> dict[str, float]:
    """Return the five functions of the user's dataset or transform with the most self time.

    Each is mapped to its share of the time in the user's code. `stacks` has pairs of a pyinstrument
    call stack and its seconds.
    """
    times: Counter[str] = Counter()
    for stack, seconds in stacks:
        frames = [frame.partition("\1")[0].split("\0") for frame in stack]
        frames = [frame for frame in frames if len(frame) == 3]
        ours = [n for n, frame in enumerate(frames) if frame[1].endswith(_CALLER)]
        theirs = frames[ours[-1] + 1 :] if ours else []
        if written := [frame for frame in theirs if not frame[1].startswith("<")]:
            name, file, line = written[-1]
            inner = "" if theirs[-1] is written[-1] else f", in {theirs[-1][0]}"
            times[f"{name} ({os.path.basename(file)}:{line}){inner}"] += round(seconds * 1e6)
    return {name: spent / times.total() for name, spent in times.most_common(5)}


def write(stacks: Iterable[tuple[Sequence[str], float]], folder: Path, title: str) -> Path:
    """Write the stacks to profile.html in the folder, under `title`, and return that path."""
    from pyinstrument.renderers import HTMLRenderer
    from pyinstrument.session import Session

    records = [(["all threads\0<thread>\0" + "0", *s], t) for s, t in stacks]
    records.sort()
    total = sum(seconds for _, seconds in records)
    session = Session.from_json(
        {
            "frame_records": records,
            "start_time": time.time(),
            "duration": total,
            "min_interval": _INTERVAL_S,
            "max_interval": _INTERVAL_S,
            "sample_count": len(records),
            "start_call_stack": [],
            "target_description": title,
            "cpu_time": 0,
            "sys_path": sys.path,
        }
    )
    with writing(folder / FILE_NAME):
        (folder / FILE_NAME).write_text(HTMLRenderer().render(session), "utf-8")
    return folder / FILE_NAME
