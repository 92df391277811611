"""Run one task: read, decode and collate it, in the same way for every loader."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from threadpoolctl import ThreadpoolController

from dlexp.contracts import (
    Bytes,
    Opaque,
    PlainScope,
    Rows,
    Scope,
    Streamed,
    Task,
    Work,
)
from dlexp.errors import DlexpError, SampleError
from dlexp.loaders.batcher import Piece, deferred
from dlexp.loaders.columns import join
from dlexp.loaders.draws import own_draws
from dlexp.loaders.reading import LARGE_READ as LARGE_READ
from dlexp.loaders.reading import fetch as fetch
from dlexp.loaders.reading import ids_in, skip
from dlexp.loaders.reading import where as where
from dlexp.profiling import sampled
from dlexp.seeding import derive, seed_globals
from dlexp.tally import Tally

Outcome = tuple[Piece, Tally] | DlexpError
"""What a worker sends back. An error that it raised would be buried in its pool's traceback."""


def group(tasks: Iterable[Task], batch_size: int) -> Iterator[list[Task]]:
    """Runs of tasks that each complete a batch or end the epoch. A streamed task runs alone."""
    run: list[Task] = []
    rows = 0
    for task in tasks:
        streamed = isinstance(task, Streamed)
        if streamed and run:
            yield run
            run = []
        run.append(task)
        rows += task.stop - task.start
        if rows >= batch_size or streamed:
            yield run
            run, rows = [], rows % batch_size
    if run:
        yield run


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
        skip(work, ids_in(task), scope.tally, error)
        return None
    finally:
        scope.tally.lap("decode")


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
    if isinstance(tasks[0], Streamed):
        return deferred(tasks[0]), tally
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
