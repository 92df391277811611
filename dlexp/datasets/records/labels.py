"""Read each sample's class from the data, for a sampler that balances the classes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dlexp.contracts import PlainScope, Store, Task
from dlexp.errors import SampleError
from dlexp.fields.naming import LABEL_NAMES
from dlexp.formats import Format
from dlexp.index import Array
from dlexp.runtime import heartbeat
from dlexp.tally import Tally

_AT_ONCE = 16


def read_labels(format: Format, store: Store) -> Array | None:
    """Return a number for each id's class, or None if no field has the name of a label.

    Equal values get equal numbers, and -1 stays -1. A sample that cannot be read gets the most
    common class, so that it is drawn no more often than any other.
    """
    scalars = {field.name: field for field in format.fields if field.kind in ("number", "text")}
    field = next((scalars[name] for name in LABEL_NAMES if name in scalars), None)
    field = field or next((f for f in scalars.values() if f.sources[0] in LABEL_NAMES), None)
    if field is None:
        return None
    if field.sources in (("cls",), ("label",)) and (listed := format.labels()) is not None:
        return listed
    narrow, name = format.narrowed(field), field.name

    def of_task(task: Task) -> list[str | None]:
        data = [store.read(read) for read in narrow.reads(task)]
        heartbeat.beat()
        try:
            values = narrow.values(task, data, PlainScope(0, Tally()))[name]
        except SampleError:
            if task.stop - task.start == 1:
                return [None]
            return [of_task(Task(sample, sample + 1))[0] for sample in range(*task)]
        return [_as_text(value) for value in values]

    def of_blocks(edges: Array) -> list[str | None]:
        return [text for start, stop in edges.tolist() for text in of_task(Task(start, stop))]

    shares = np.array_split(np.stack(format.blocks(), 1), 4 * _AT_ONCE)
    numbers: dict[str | None, int] = {None: -2, "-1": -1}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        texts = (text for share in pool.map(of_blocks, shares) for text in share)
        labels = np.fromiter((numbers.setdefault(text, len(numbers)) for text in texts), np.int64)
    labels[labels == -2] = np.bincount(labels[labels >= -1] + 1, minlength=1).argmax() - 1
    return labels


def _as_text(value: object) -> str:
    if isinstance(value, bytes | memoryview):
        return str(value, "utf-8", "surrogateescape").strip()
    return str(value)
