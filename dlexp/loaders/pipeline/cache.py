"""Keep the deterministic part of each task's work, from the first epoch on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dlexp.contracts import Bytes, Keeper, Rows, Scope, Source, Task, keeper_of

if TYPE_CHECKING:  # that module imports torch, which composing a config must not
    from dlexp.loaders.pipeline.cache_entries import Entries

SERVED = "from_the_decoded_cache"


@dataclass(frozen=True)
class _KeepsBytes(Keeper):
    """A `Keeper` that caches the raw bytes, for a source that has no keeper of its own."""

    source: Source

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[list[bytes], int]:
        return [bytes(part) for part in data], sum(map(len, data))

    def finish(self, task: Task, kept: list[bytes], scope: Scope) -> Rows:
        return self.source.decode(task, kept, scope)


class DecodedCache:
    """A cache that serves later epochs from what the first epoch has decoded.

    It fills once and evicts nothing, because every epoch needs each task once and so no entry is
    worth more than another. Decoder threads share this object, and worker processes share its
    `entries`.
    """

    def __init__(self, source: Source, entries: "Entries") -> None:
        keeper = keeper_of(source)
        self._keeper = keeper or _KeepsBytes(source)
        self._version: object = None
        self._per_sample = self._keeper.per_sample
        self.entries = entries
        """The entries are keyed by sample where possible, because shuffling regroups the tasks."""
        self.details = {"decoded_cache": keeper.holds if keeper else "bytes"}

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
        """Return whether the task can be served without a read."""
        if self._per_sample:
            return all(sample in self.entries for sample in range(*task))
        return task in self.entries

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        """Decode a task as the source does, and keep its deterministic part if there is room."""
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
        """Return the rows of a task that the cache has, with this epoch's random steps."""
        scope.tally.counts[SERVED] += task.stop - task.start
        if self._per_sample:
            return self._keeper.finish(task, [self.entries[n] for n in range(*task)], scope)
        return self._keeper.finish(task, self.entries[task], scope)
