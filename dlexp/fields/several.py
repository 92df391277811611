"""Decode a field that holds a list of images, masks or clips, such as a `List(Image)` column."""

from typing import Any

import numpy as np

from dlexp.columns import as_batch
from dlexp.contracts import Batch, PlainScope, Rows, Scope
from dlexp.fields.base import Kind, Values
from dlexp.index import Array
from dlexp.tally import Tally

_USUAL_LENGTH = 4


class Several(Kind):
    """Wraps another kind, which decodes each sample's list as if it were a batch.

    Each of that kind's columns becomes a list with an entry for each sample. For pictures, an entry
    is a tensor of (pictures, 3, crop, crop). An empty list stays one, and a null stays None.
    """

    __reduce__ = object.__reduce__  # The inner kind decides how it is pickled for a worker.

    def __init__(self, inner: Kind) -> None:
        super().__init__(inner.setting)
        self._inner, self.details, self.needs = inner, inner.details, inner.needs
        self.task_rows = max(inner.task_rows // _USUAL_LENGTH, 1)
        self.sample_bytes = inner.sample_bytes and inner.sample_bytes * _USUAL_LENGTH
        self.gil_share, self.own_code = inner.gil_share, inner.own_code
        self.size_varies = not inner.own_code

    def follow_changes(self) -> None:
        self._inner.follow_changes()
        self.gil_share, self.own_code = self._inner.gil_share, self._inner.own_code

    def rows(self, values: Values, ids: Array, scope: Scope) -> Rows:
        made: list[Any] = []
        for at, items in enumerate(values[self.name]):
            if not items:
                made.append(items)
                continue
            own = {name: [values[name][at]] * len(items) for name in self.needs}
            own_ids = ids[at : at + 1].repeat(len(items))
            own_scope = PlainScope(scope.epoch, scope.tally, len(items))
            made.append(self._inner.rows(own | {self.name: items}, own_ids, own_scope))
        return {self.name: made}

    def collate(self, batch: Batch, tally: Tally) -> None:
        entries = []
        for rows, sample in zip(batch[self.name], batch["id"].tolist(), strict=True):
            if rows:
                count = len(next(iter(rows.values())))
                rows = as_batch({"id": np.full(count, sample), **rows})
                self._inner.collate(rows, tally)
            entries.append(rows)
        for name in (self.name, *(self.name + ending for ending in self._inner.further_columns)):
            if name == self.name or name not in batch:
                batch[name] = [entry[name] if entry else entry for entry in entries]
