"""Run one task: the reading, counting and skipping that every loader shares."""

import time
from collections.abc import Iterator

from dlexp.contracts import Allocate, Bytes, Rows, Scope, Task, Work
from dlexp.errors import SampleError
from dlexp.tally import Tally


def group(tasks: Iterator[Task], batch_size: int) -> Iterator[list[Task]]:
    """Runs of tasks that each complete at least one batch, or end the epoch."""
    run: list[Task] = []
    rows = 0
    for task in tasks:
        run.append(task)
        rows += task.stop - task.start
        if rows >= batch_size:
            yield run
            run, rows = [], rows % batch_size
    if run:
        yield run


def fetch(
    work: Work, task: Task, tally: Tally, memory: Allocate | None = None
) -> list[Bytes] | None:
    """The bytes of the task's reads, in `memory` if the store can use it. None if skipped."""
    tally.start()
    data = []
    try:
        for read in work.source.reads(task):
            into = memory(read.length).data if memory else None
            asked = time.perf_counter()
            if work.delay_s:
                time.sleep(work.delay_s)
            data.append(work.store.read(read, into, tally))
            tally.count_read(len(data[-1]), time.perf_counter() - asked)
    except SampleError as error:
        _skip(work, task, tally, error)
        return None
    finally:
        tally.lap("read")
    return data


def decode(work: Work, task: Task, data: list[Bytes], scope: Scope) -> Rows | None:
    """The task's rows, or None if the task is skipped."""
    scope.tally.start()
    try:
        return work.source.decode(task, data, scope)
    except SampleError as error:
        _skip(work, task, scope.tally, error)
        return None
    finally:
        scope.tally.lap("decode")


def _skip(work: Work, task: Task, tally: Tally, error: SampleError) -> None:
    if not work.skip_bad:
        raise SampleError(f"{error} To pass over such samples, set on_error=skip.") from None
    tally.skipped += [(sample, str(error)) for sample in range(*task)]


def where(work: Work, task: Task) -> str:
    """The task as a user knows it, for messages."""
    reads = work.source.reads(task)
    return work.store.where(reads[0].key) if reads else f"sample {task.start}"
