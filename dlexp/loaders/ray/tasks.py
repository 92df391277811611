"""Run dlexp's tasks as a Ray Data source, whose rows carry the workers' pickled outcomes."""

import pickle
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from dlexp.columns import join
from dlexp.contracts import Batch, EpochTask, Piece, Rows, Streamed, Task, Tasks, Work
from dlexp.errors import DlexpError
from dlexp.index import Array
from dlexp.loaders.batcher import deliver
from dlexp.loaders.ray.feed import ONCE, Parcel, RayFeed
from dlexp.loaders.tasks import Outcome, group, run, unpack
from dlexp.runtime.memory import BufferPool
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.ray import Ray

Run = Array | list[Task]
"""A run of tasks. An epoch's runs are all held at once, so plain tasks are packed in arrays."""
# A CPU idles for about 0.1 s between Ray tasks, so each gets enough runs to outweigh that.
_TASK_BYTES = 256e6
_MOST_RUNS = 16  # unless that makes too many tasks; small results wait for their task's end
_MOST_TASKS = 2000
_LARGE = 1 << 16
_BLOCK_BYTES = 1 << 20  # a task hands over its rows when it has this much


def _collate(parts: list[Rows]) -> Rows:
    """Join the parts as NumPy arrays, which pickle can send without a copy."""
    for part in parts:
        for name, column in part.items():
            if isinstance(column, torch.Tensor):
                with suppress(TypeError):  # a type that NumPy lacks
                    part[name] = column.numpy()
    return join(parts)


def _cells(outcome: Outcome) -> Any:
    """Return an outcome as an Arrow table of binary rows, without copying its large arrays.

    The first row holds the number of large arrays and then the pickle. Each further row is one
    array.
    """
    large: list[Any] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE:
            return True
        large.append(buffer.raw())
        return False

    head = pickle.dumps(outcome, protocol=5, buffer_callback=is_small)
    cells = []
    for data in map(pa.py_buffer, [len(large).to_bytes(8) + head, *large]):
        offsets = pa.py_buffer(np.array([0, data.size], np.int64))
        cells.append(pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, data]))
    return pa.table({"bytes": pa.chunked_array(cells)})


def _packed(tasks: list[Task]) -> Run:
    return tasks if isinstance(tasks[0], EpochTask | Streamed) else np.array(tasks, np.int64)


def _tasks(packed: Run) -> list[Task]:
    return packed if isinstance(packed, list) else [Task(*pair) for pair in packed.tolist()]


def _read(parcel: Parcel, epoch: int, runs: list[Run]) -> Iterator[Any]:
    import ray

    work = parcel.open()
    for edges in runs:
        tasks = _tasks(edges)
        outcome = run(work, epoch, tasks, _collate)
        if not isinstance(outcome, DlexpError) and not isinstance(tasks[0], Streamed):
            outcome[1].decoded_on[ray.util.get_node_ip_address()] += outcome[0].planned
        yield _cells(outcome)
        if isinstance(outcome, DlexpError):
            return


class TaskFeed(RayFeed):
    arranges = True

    def __init__(self, options: "Ray", work: Work) -> None:
        if work.source.opaque is not None:
            work.source.opaque.refuse_iterable("ray")
        self._pool = BufferPool(work.allocate, spare=64)
        super().__init__(options, work)

    def _runs_per_task(self, runs: list[Run]) -> int:
        source, tasks = self.work.source, _tasks(runs[0])
        size = sum(max(read.length, 0) for task in tasks for read in source.reads(task))
        size += sum(stop - start for start, stop in tasks) * (source.sample_bytes or 0)
        wanted = min(
            int(_TASK_BYTES // max(size, 1)), _MOST_RUNS, len(runs) // (4 * self.options.workers)
        )
        return max(wanted, -(-len(runs) // _MOST_TASKS), 1)

    def _dataset(self, epoch: int, runs: list[Run]) -> Any:
        import ray.data
        from ray.data.block import BlockMetadata

        each, parcel = self._runs_per_task(runs), self.parcel
        shares = [runs[at : at + each] for at in range(0, len(runs), each)]

        class Source(ray.data.Datasource):  # type: ignore[misc]
            def estimate_inmemory_data_size(self) -> None:
                return None

            def get_read_tasks(self, *arguments: Any, **keywords: Any) -> list[Any]:
                unknown = BlockMetadata(
                    num_rows=None, size_bytes=None, input_files=None, exec_stats=None
                )
                return [
                    ray.data.ReadTask(partial(_read, parcel, epoch, s), unknown) for s in shares
                ]

        with self.context() as context:
            context.target_max_block_size = _BLOCK_BYTES
            return ray.data.read_datasource(
                Source(),
                compute=ray.data.TaskPoolStrategy(size=self.options.workers),
                override_num_blocks=len(shares),
                ray_remote_args=dict(ONCE),
            )

    def _pieces(self, epoch: int, tasks: Tasks, tally: Tally) -> Iterator[Piece]:
        runs = [_packed(run) for run in group(tasks, self.options.batch_size)]
        if not runs:
            return
        blocks = self._dataset(epoch, runs).iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=self.options.prefetch
        )
        cells = (cell.as_buffer() for block in self.in_time(blocks) for cell in block["bytes"])
        planned = 0
        for cell in cells:
            head = cell.to_pybytes()
            large = list(islice(cells, int.from_bytes(head[:8])))
            tally.start()
            outcome = pickle.loads(head[8:], buffers=map(self._copy, large))
            tally.lap("collate")
            piece = unpack(outcome, tally)
            planned += piece.planned
            yield piece
            if tasks.overdue() and planned < tasks.rows:
                tasks.cut_short(planned)
                return

    def _copy(self, data: Any) -> Array:
        """Copy data out of Ray's object store, which is read-only and ends with Ray."""
        ours = self._pool.take(data.size)
        ours[:] = np.frombuffer(data, np.uint8)
        return ours

    def stream(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        pieces = self._pieces(epoch, tasks, tally)
        yield from deliver(pieces, self.work, epoch, self.options.batch_size, tally, tasks)
