"""Check a `Dataset`, and the `Source` that it opens."""

import pickle
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dlexp.columns import join
from dlexp.contracts import (
    Bytes,
    Context,
    Dataset,
    Experiment,
    Loader,
    PlainScope,
    Rows,
    Sampler,
    Source,
    Storage,
    Store,
    Task,
    as_source,
    keeper_of,
)
from dlexp.contracts.storage import read_bytes
from dlexp.devices.cpu import Cpu
from dlexp.errors import SampleError
from dlexp.index import Index
from dlexp.input.location import open_origin
from dlexp.loaders.pipeline import Pipeline
from dlexp.loaders.torch import Torch
from dlexp.order.tasks import tasks_of
from dlexp.samplers.sequential import Sequential
from dlexp.steps.none import NoStep
from dlexp.storage.posix import Posix
from dlexp.tally import Tally
from dlexp.testing.comparing import expect, same
from dlexp.training import Batches

_BATCH = 5


def check_dataset(
    dataset: Dataset, storage: Storage | None = None, sampler: Sampler | None = None
) -> None:
    """Check a dataset whose `path` names a little good data, all of which is read several times.

    Args:
        dataset: The options to check. A broken promise raises `AssertionError`.
        storage: Where the data lies. The default is the file system.
        sampler: The order to read in. A graph needs its graph sampler.

    Example:
        check_dataset(Records(path="records"))
    """
    order = sampler or Sequential()

    def experiment(loader: Loader) -> Experiment:
        built = Experiment(
            dataset=dataset,
            storage=storage or Posix(),
            loader=loader,
            device=Cpu(),
            sampler=order,
            step=NoStep(),
        )
        built.check()
        return built

    in_processes = experiment(Torch(workers=1, batch_size=_BATCH))
    if in_processes.form == "tasks":
        store = open_origin(in_processes)
        with tempfile.TemporaryDirectory() as folder:
            index = _checked_index(dataset, store, Path(folder, "index"))
            _check_source(dataset.open(index, Context(0, {}, order)), store)
    # With the same `prefers`, so that both decode in the same way.
    threads = _ThreadsLikeTorch(workers=2, batch_size=_BATCH)
    in_threads = experiment(threads)
    with Batches(lambda ranks: in_processes) as first, Batches(lambda ranks: in_threads) as second:
        expect(same(list(first), list(second)), "Threads and processes gave different batches.")


class _ThreadsLikeTorch(Pipeline):
    prefers = Torch.prefers


def _checked_index(dataset: Dataset, store: Store, folder: Path) -> Index:
    """Return the index as ranks get it: mapped from files, and read-only."""
    index, again = dataset.index(store), dataset.index(store)
    for name, array in index.arrays.items():
        expect(not array.dtype.hasobject, f"The index's {name} holds objects. Use pack_keys.")
        expect(array.tobytes() == again.arrays[name].tobytes(), f"Two listings differ in {name}.")
    index.save(folder)
    return Index.load(folder)


def _check_source(opened: object, store: Store) -> None:
    for name in ("details", "sample_bytes", "blocks", "split", "reads", "decode"):
        expect(hasattr(opened, name), f"A source must have `{name}`.")
    source = as_source(opened)
    blocks = source.blocks()
    expect(blocks.starts.dtype == blocks.stops.dtype == np.int64, "`blocks` must be int64.")
    ids = blocks.ids()
    expect(len(ids), "`index` must raise UsageError if there are no samples.")
    expect(len(np.unique(ids)) == len(ids), "`blocks` has an id twice.")
    tasks = list(tasks_of(blocks, source, _BATCH))
    if not source.task_is_batch:
        cut = [sample for task in tasks for sample in range(*task)]
        expect(cut == ids.tolist(), "`split` must give each id of its range once, in order.")
    copy = pickle.loads(pickle.dumps(source))
    rows = [_decode(source, task, _fetch(source, store, task)) for task in tasks]
    with ThreadPoolExecutor(4) as threads:
        again = threads.map(lambda task: _decode(copy, task, _fetch(copy, store, task)), tasks)
        expect(same(rows, list(again)), "A pickled copy, in threads, decoded other values.")
    expect(same(np.concatenate([part["id"] for part in rows]), ids), "`id` is not the tasks' ids.")
    if not source.task_is_batch:
        for part in rows:
            expect({*map(len, part.values())} == {len(part["id"])}, "Each id needs one row.")
        _check_hooks(source, store, tasks, rows)
        _check_bad_data(source, tasks[0], _fetch(source, store, tasks[0]))


def _check_hooks(source: Source, store: Store, tasks: list[Task], rows: list[Rows]) -> None:
    first = tasks[0]
    if source.divisible:
        singles = [Task(sample, sample + 1) for sample in range(*first)]
        parts = [_decode(source, task, _fetch(source, store, task)) for task in singles]
        expect(same(join(parts), rows[0]), "It is `divisible`, but parts decode to other values.")
    if source.decodes_together:
        data = [_fetch(source, store, task) for task in tasks[:3]]
        together = source.decode_all(tasks[:3], data, _scope(*tasks[:3]))
        expect(together is None or same(together, join(rows[:3])), "`decode_all` is not `decode`.")
    if halves := keeper_of(source):
        read = _fetch(source, store, first)
        kept, _ = halves.keep(first, read, _scope(first))
        for part in read:
            part[:] = bytes(len(part))  # as a loader would reuse it
        for _ in range(2):
            served = halves.finish(first, kept, _scope(first))
            expect(same(served, rows[0]), "`keep` and `finish` gave other values than `decode`.")


def _check_bad_data(source: Source, task: Task, data: Sequence[Bytes]) -> None:
    """Check that garbage bytes raise no error but `SampleError`. Not noticing them is allowed."""
    try:
        _decode(source, task, [memoryview(bytearray(b"\xa5" * len(part))) for part in data])
    except SampleError:
        return
    except Exception as error:
        raise AssertionError(f"Bad data must raise SampleError, and not {error!r}.") from error


def _fetch(source: Source, store: Store, task: Task) -> list[memoryview]:
    return [memoryview(bytearray(read_bytes(store, read))) for read in source.reads(task)]


def _scope(*tasks: Task) -> PlainScope:
    scope = PlainScope(0, Tally(), sum(stop - start for start, stop in tasks))
    scope.tally.start()
    return scope


def _decode(source: Source, task: Task, data: Sequence[Bytes]) -> Rows:
    rows = source.decode(task, data, _scope(task))
    expect("id" in rows, "`decode` must return the column `id`.")
    return rows
