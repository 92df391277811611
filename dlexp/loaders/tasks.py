"""Run one task: the reading, counting and skipping that every loader shares."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from threadpoolctl import ThreadpoolController

from dlexp.contracts import (
    WHOLE,
    Allocate,
    Bytes,
    Opaque,
    Picked,
    PlainScope,
    Rows,
    Scope,
    Task,
    Work,
)
from dlexp.errors import DlexpError, Overdue, SampleError, changed
from dlexp.loaders.batcher import Piece
from dlexp.loaders.columns import join
from dlexp.loaders.draws import own_draws
from dlexp.memory import page_aligned
from dlexp.profiling import sampled
from dlexp.seeding import derive, seed_globals
from dlexp.tally import Tally

Outcome = tuple[Piece, Tally] | DlexpError
"""What a worker sends back. An error that it raised would be buried in its pool's traceback."""
LARGE_READ = 1 << 20
"""Such a read may become a tensor as it is."""


def group(tasks: Iterable[Task], batch_size: int) -> Iterator[list[Task]]:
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


def ids_in(task: Task) -> Sequence[int]:
    return task.ids.tolist() if isinstance(task, Picked) else range(*task)


def fetch(
    work: Work, task: Task, tally: Tally, memory: Allocate | None = None
) -> list[Bytes] | None:
    """The bytes of the task's reads, in `memory` if the store can use it. None if skipped.

    The caller times it, since the CPU clock is a system call that several tasks can share.
    """
    data, origin = [], ""
    try:
        for read in work.source.reads(task):
            origin = read.origin
            asked = time.perf_counter()
            if work.delay_s:
                time.sleep(work.delay_s)
            if read.length == WHOLE:
                data.append(work.store.read_whole(read.key, memory or page_aligned, tally))
            else:  # `bytes` cannot become a tensor
                allocate = memory or (page_aligned if read.length >= LARGE_READ else None)
                data.append(
                    work.store.read(read, allocate(read.length).data if allocate else None, tally)
                )
            tally.count_read(len(data[-1]), time.perf_counter() - asked)
            if work.versions and read.key in work.versions:
                _check_unchanged(work, read.key)
    except Overdue as overdue:
        overdue.waiting_for = f"the read of {where(work, task)}"
        raise
    except SampleError as error:
        _skip(work, task, tally, SampleError(f"{error} It is {origin}.") if origin else error)
        return None
    return data


def _check_unchanged(work: Work, key: str) -> None:
    """After the read, so that bytes from a file that was rewritten meanwhile are never used."""
    if work.store.versions([key]).get(key) != work.versions[key]:
        raise changed(work.store.where(key))


def decode(
    work: Work, task: Task, data: list[Bytes], scope: Scope, how: Callable[..., Rows] | None = None
) -> Rows | None:
    """The task's rows, less those that are skipped. `how` stands in for the source's own way."""
    scope.tally.start()
    try:
        return (how or work.source.decode)(task, data, scope)
    except SampleError as error:
        if work.skip_bad and work.divisible and task.stop - task.start > 1:
            rows = _each(work, scope.epoch, [Task(n, n + 1) for n in range(*task)], scope.tally)
            return join(rows) if rows else None
        _skip(work, task, scope.tally, error)
        return None
    finally:
        scope.tally.lap("decode")


def _skip(work: Work, task: Task, tally: Tally, error: SampleError) -> None:
    if not work.skip_bad:
        raise SampleError(f"{error} To pass over such samples, set on_error=skip.") from None
    reason = str(error)
    tally.skipped += [(sample, reason) for sample in ids_in(task)]


def _each(work: Work, epoch: int, tasks: Sequence[Task], tally: Tally) -> list[Rows]:
    parts = []
    for task in tasks:
        tally.start()
        data = fetch(work, task, tally)
        tally.lap("read")
        scope = PlainScope(epoch, tally, task.stop - task.start)
        if data is not None and (rows := decode(work, task, data, scope)):
            parts.append(rows)
    return parts


def run(
    work: Work, epoch: int, tasks: Sequence[Task], collate: Callable[[list[Rows]], Rows] = join
) -> Outcome:
    """Read, decode and collate a run of tasks, one after another, as a worker does."""
    tally, planned = Tally(), sum(stop - start for start, stop in tasks)
    try:
        first = ids_in(tasks[0])[0]
        with sampled(work.profile, "workers", tally), own_draws(work, epoch, first):
            if isinstance(work.source, Opaque):
                ids = [sample for task in tasks for sample in ids_in(task)]
                return Piece(work.source.load(ids, tally, work.skip_bad), planned), tally
            parts = _each(work, epoch, tasks, tally)
            collated = collate(parts) if parts else None
            tally.lap("collate")
    except DlexpError as error:
        return portable(error)
    return Piece(collated, planned), tally


def seed_worker(work: Work, epoch: int, tasks: Sequence[Task]) -> None:
    """Seed a worker process's global generators, whichever worker gets the tasks."""
    seed_globals(derive(work.seed, epoch, ids_in(tasks[0])[0]))


def portable(error: DlexpError) -> DlexpError:
    """Pickling drops an error's cause, which here is the user's own code. It keeps notes."""
    if error.__cause__:
        error.add_note("".join(traceback.format_exception(error.__cause__)))
    return error


def unpack(outcome: Outcome, total: Tally) -> Piece:
    if isinstance(outcome, DlexpError):
        raise outcome
    total.add(outcome[1])
    return outcome[0]


def one_core_each() -> Callable[[], None]:
    """What a thread calls to stop torch from starting a team of threads under it.

    `torch.set_num_threads` would change the trainer's threads too; OpenMP's is per thread.
    """
    openmp = ThreadpoolController().select(user_api="openmp")

    def limit() -> None:
        torch.get_num_threads()  # torch sets a new thread's limit on first use, so do that first
        openmp.limit(limits=1)

    return limit


def where(work: Work, task: Task) -> str:
    """The task as a user knows it, for messages."""
    reads = work.source.reads(task)
    return work.store.where(reads[0].key) if reads else f"sample {ids_in(task)[0]}"
