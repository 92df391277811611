"""Give each field's raw values from the container to its kind."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from dlexp import given
from dlexp.batching import StackedRows
from dlexp.contracts import (
    BAD_ROWS,
    Batch,
    Bytes,
    Context,
    Fetch,
    PlainScope,
    Ranges,
    Read,
    Rows,
    Scope,
    Source,
    Task,
)
from dlexp.errors import IncompatibleOptions, SampleError, UsageError, describe
from dlexp.fields.base import Kind, Setting
from dlexp.fields.naming import KINDS, Field
from dlexp.fields.own import OwnDecode
from dlexp.formats.base import Values
from dlexp.formats.choosing import open_container
from dlexp.index import Array, Index
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_WINDOW_BYTES = 160e6
_OWN_TASK_ROWS = 8


class RecordSource(Source):
    def __init__(self, index: Index, options: "Records", context: Context) -> None:
        self._made_from = index, options, context
        self._objects = given.current()
        self._container = container = open_container(index)
        if container.reads_groups and getattr(context.sampler, "repeats", False):
            raise IncompatibleOptions(
                "This sampler draws single samples, and each would take a whole row group or "
                "compressed file to read. Use sampler=shuffle."
            )
        self._own = OwnDecode(options, container.place, context.seed) if options.decode else None
        self._kinds = [] if self._own else [self._kind(field) for field in container.fields]
        self._check_unused(options)
        self.divisible = not container.facts.get("streams")
        self.own_code = bool(self._own) or any(k.own_code or k.is_the_users for k in self._kinds)
        self.gil_share = None
        self.pictures = [f.name for f in container.fields if f.kind in ("image", "video")]
        self.sample_bytes = sum(kind.sample_bytes for kind in self._kinds) or None
        self.usual_window = min(container.window, int(_WINDOW_BYTES // (self.sample_bytes or 1)))
        self.size_varies = not container.reads_groups and any(k.size_varies for k in self._kinds)
        self._task_rows = min((kind.task_rows for kind in self._kinds), default=_OWN_TASK_ROWS)
        kinds = ", ".join(f"{field.name} ({field.kind})" for field in container.fields)
        self.details = container.details | {"fields": "dataset.decode" if self._own else kinds}
        for kind in self._kinds:
            self.details |= kind.details
        self.batching = _Collating(self._kinds, self._own, options.collate_fn is not None)

    def follow_changes(self) -> None:
        for kind in self._kinds:
            kind.follow_changes()

    def __reduce__(self) -> tuple[Any, ...]:
        """Tokenizers and codecs do not pickle, so each process makes its own."""
        return _remade, (self._objects, *self._made_from)

    def _kind(self, field: Field) -> Kind:
        _, options, context = self._made_from
        try:
            found = resolve_name(KINDS.get(field.kind, field.kind))
        except Exception as error:
            raise UsageError(f"Cannot import the kind {field.kind}: {describe(error)}") from None
        if not (isinstance(found, type) and issubclass(found, Kind)):
            raise UsageError(f"{field.kind} is no subclass of {Kind.__module__}.Kind.")
        return found(
            Setting(
                field.name,
                options,
                context,
                self._container.place,
                self._container.facts,
                field.sources,
            )
        )

    def _check_unused(self, options: "Records") -> None:
        fields = self._container.fields
        kinds, names = set() if self._own else {f.kind for f in fields}, {f.name for f in fields}
        if options.tokenizer and "tokens" not in kinds:
            raise UsageError(
                "No field uses dataset.tokenizer. Add one: dataset.fields.tokens=text:tokens"
            )
        if options.transform and "image" not in kinds:
            raise UsageError("No field is an image, so dataset.transform would never run.")
        for field in fields:
            if field.kind in ("tokens", "audio") and f"{field.name}_length" in names:
                raise UsageError(
                    f"{field.name}_length is taken by the lengths. Rename it in dataset.fields."
                )

    def sample_labels(self) -> None:
        """They are known only once the samples are read."""

    def class_names(self) -> list[str] | None:
        return self._container.index.classes

    def blocks(self) -> Ranges:
        return self._container.blocks()

    def split(self, start: int, stop: int) -> Iterable[Task]:
        return self._container.split(start, stop, self._task_rows)

    def reads(self, task: Task) -> Sequence[Read]:
        return self._container.reads(task)

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        values = self._container.values(task, data, scope.epoch, scope.tally)
        return self._rows(values, np.arange(*task), scope)

    def decoded_bytes(self, task: Task, data: Sequence[Bytes]) -> int:
        """Only the kinds whose size varies are decoded, so no transform of the user's is called."""
        ids = np.arange(*task)
        scope = PlainScope(0, Tally(), len(ids))
        values = self._container.values(task, data, scope.epoch, scope.tally)
        columns = [k.column(values[k.name], ids, scope) for k in self._kinds if k.size_varies]
        return len(pickle.dumps(columns))

    def decode_all(
        self, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], scope: Scope
    ) -> Rows | None:
        if self.own_code or self._task_rows == 1:
            return None
        try:
            pairs = zip(tasks, data, strict=True)
            parts = [self._container.values(*pair, scope.epoch, scope.tally) for pair in pairs]
            values = {name: list(chain.from_iterable(p[name] for p in parts)) for name in parts[0]}
            return self._rows(values, np.concatenate([np.arange(*task) for task in tasks]), scope)
        except SampleError:
            return None

    def _rows(self, values: Values, ids: Array, scope: Scope) -> Rows:
        rows = {"id": ids} | (self._own.rows(values, ids, scope) if self._own else {})
        for kind in self._kinds:
            rows |= kind.column(values[kind.name], ids, scope)
        return rows

    def stream_rows(
        self, task: Task, part: int, parts: int, scope: Scope, fetch: Fetch
    ) -> Iterator[Rows]:
        """A part with a bad sample is taken again one by one, so that only that one is lost."""
        for own, lines in self._container.stream(task, fetch):
            try:
                yield self._of_lines(own.start, lines, scope)
            except SampleError:
                for sample, line in enumerate(lines, own.start):
                    try:
                        yield self._of_lines(sample, [line], scope)
                    except SampleError as error:
                        yield {"id": np.array([sample]), BAD_ROWS: [error]}

    def _of_lines(self, first: int, lines: list[bytes], scope: Scope) -> Rows:
        own = PlainScope(scope.epoch, scope.tally, len(lines))
        return self.decode(Task(first, first + len(lines)), [b"".join(lines)], own)


def _remade(objects: Any, *arguments: Any) -> RecordSource:
    with given.offered(objects):
        return RecordSource(*arguments)


class _Collating(StackedRows):
    def __init__(self, kinds: list[Kind], own: OwnDecode | None, has_collate_fn: bool) -> None:
        self._kinds, self._own = kinds, own
        self.may_draw = has_collate_fn or any(kind.is_the_users for kind in kinds)

    def finish(self, batch: Batch, tally: Tally) -> Batch:
        if self._own:
            self._own.collate(batch)
        for kind in self._kinds:
            kind.collate(batch, tally)
        return batch
