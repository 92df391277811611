"""Keep the deterministic part of each task's work, from the first epoch on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dlexp.contracts import Bytes, Keeper, Rows, Scope, Source, Task, keeper_of
from dlexp.loaders.pipeline.cache_entries import Entries

SERVED = "from_the_decoded_cache"


@dataclass(frozen=True)
class _KeepsBytes(Keeper):
    """For a source that does not say what is deterministic."""

    source: Source

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[list[bytes], int]:
        return [bytes(part) for part in data], sum(map(len, data))

    def finish(self, task: Task, kept: list[bytes], scope: Scope) -> Rows:
        return self.source.decode(task, kept, scope)


class DecodedCache:
    """It fills once and evicts nothing: every epoch needs each task once, so none is worth more.

    Decoder threads share this object, and worker processes share its `entries`.
    """

    def __init__(self, source: Source, entries: Entries) -> None:
        keeper = keeper_of(source)
        self._keeper = keeper or _KeepsBytes(source)
        self._version: object = None
        self._per_sample = self._keeper.per_sample
        self.entries = entries
        """By sample where that can be: a shuffled epoch cuts its tasks at other places."""
        self.details = {"decoded_cache": "decoded" if keeper else "bytes"}

    @property
    def full(self) -> bool:
        return self.entries.full

    def drop_if_outdated(self) -> None:
        """Empty the cache if the trainer has changed what made its entries. Call before a pass."""
        version = self._keeper.version()
        if version != self._version:
            self.entries.clear()
            self._version = version

    def has(self, task: Task) -> bool:
        if self._per_sample:
            return all(sample in self.entries for sample in range(*task))
        return task in self.entries

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        """As the source does, but keeping what can be kept."""
        kept, size = self._keeper.keep(task, data, scope)
        rows = self._keeper.finish(task, kept, scope)
        entries: dict[Any, Any]
        entries = dict(enumerate(kept, task.start)) if self._per_sample else {task: kept}
        self.entries.add(entries, size)
        return rows

    def serve_all(self, tasks: Sequence[Task], scope: Scope) -> Rows | None:
        """Return the rows of several tasks, or None if they must be taken one by one."""
        if not self._per_sample:
            return None
        try:
            kept = [self.entries[sample] for start, stop in tasks for sample in range(start, stop)]
        except KeyError:
            return None
        scope.tally.counts[SERVED] += len(kept)
        return self._keeper.finish_all(tasks, kept, scope)

    def serve(self, task: Task, scope: Scope) -> Rows:
        scope.tally.counts[SERVED] += task.stop - task.start
        if self._per_sample:
            return self._keeper.finish(task, [self.entries[n] for n in range(*task)], scope)
        return self._keeper.finish(task, self.entries[task], scope)
