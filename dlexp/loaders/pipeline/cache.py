"""Keep the deterministic part of each task's work, from the first epoch on."""

import threading
from collections.abc import Sequence
from typing import Any

from dlexp.contracts import Bytes, Rows, Scope, Source, Task

SERVED = "from_the_decoded_cache"
_ENTRY_BYTES = 400  # the Python objects around each


class DecodedCache:
    """It fills once and evicts nothing: every epoch needs each task once, so none is worth more."""

    def __init__(self, source: Source, budget: float) -> None:
        self._source: Any = source
        self._decodes = hasattr(source, "keep")
        self._room = budget
        self._lock = threading.Lock()
        self.kept: dict[Task, Any] = {}
        self.details = {"decoded_cache": "decoded" if self._decodes else "bytes"}

    @property
    def full(self) -> bool:
        return self._room < 0

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        """As the source does, but keeping what can be kept."""
        if self._decodes:
            kept, size = self._source.keep(task, data, scope)
        else:
            kept, size = [bytes(part) for part in data], sum(map(len, data))
        rows = self._finish(task, kept, scope)
        with self._lock:
            self._room -= size + _ENTRY_BYTES
            if self._room >= 0:
                self.kept[task] = kept
        return rows

    def serve(self, task: Task, scope: Scope) -> Rows:
        scope.tally.counts[SERVED] += task.stop - task.start
        return self._finish(task, self.kept[task], scope)

    def _finish(self, task: Task, kept: Any, scope: Scope) -> Rows:
        rows: Rows = (self._source.finish if self._decodes else self._source.decode)(
            task, kept, scope
        )
        return rows
