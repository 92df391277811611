"""Cut ranges of ids into the tasks that a loader runs."""

from collections.abc import Iterator

from dlexp.contracts import IdBatchTask, Ranges, Source, Task

_SLICE = 4096  # how many ranges are turned into Python ints at a time


def tasks_of(
    ranges: Ranges, source: Source, batch_size: int, first_step: int = 0
) -> Iterator[Task]:
    """Return the tasks that cover `ranges`, in order.

    A `divisible` source's tasks end where batches end. A source whose task is a batch gets one
    `IdBatchTask` for each batch, numbered from `first_step`.
    """
    if source.task_is_batch:
        return _batch_tasks(ranges, batch_size, first_step)
    return _split(ranges, source, batch_size)


def _split(ranges: Ranges, source: Source, batch_size: int) -> Iterator[Task]:
    split, divisible, room = source.split, source.divisible, batch_size
    for at in range(0, len(ranges.starts), _SLICE):
        starts, stops = (edge[at : at + _SLICE].tolist() for edge in ranges)
        for start, stop in zip(starts, stops, strict=True):
            while divisible and stop - start >= room:
                yield from split(start, start + room)
                start, room = start + room, batch_size
            if start == stop:
                continue
            room -= stop - start
            yield from split(start, stop)


def _batch_tasks(ranges: Ranges, size: int, first_step: int) -> Iterator[Task]:
    ids = ranges.ids()
    for step, at in enumerate(range(0, len(ids), size), first_step):
        own = ids[at : at + size].copy()
        task = IdBatchTask(step * size, step * size + len(own))
        task.ids = own
        yield task
