"""Accept a source that does not subclass `Source`, but only has members of the same names.

Such a source has an optional part if it has every member of one of the Protocols below. `Source`
and `Keeper` say what each member promises; `stream` and `stream_in` are shorter forms of
`Source.stream_rows`. `as_source` adapts the object once, when it is opened, so that the rest of
dlexp deals only with a `Source`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from dlexp.contracts.base import Bytes, Rows, Task
from dlexp.contracts.encoded import EncodedImages, EncodedTable
from dlexp.contracts.source import Fetch, Keeper, Scope, Source
from dlexp.contracts.stream import Batching
from dlexp.errors import UsageError
from dlexp.index import Array


class Divisible(Protocol):
    divisible: bool


class ReadsSingly(Protocol):
    reads_singly: bool


class DecodesTogether(Protocol):
    def decode_all(
        self, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], scope: Scope
    ) -> Rows | None: ...


class Streams(Protocol):
    stream_parts: int
    usual_window: int | None

    def stream(self, task: Task, part: int, parts: int, fetch: Fetch) -> Iterator[Rows]: ...


class StreamsInScope(Protocol):
    def stream_in(self, task: Task, scope: Scope, fetch: Fetch) -> Iterator[Rows]: ...


class CacheableDecode(Protocol):
    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[Any, int]: ...

    def finish(self, task: Task, kept: Any, scope: Scope) -> Rows: ...


class KeptPerSample(Protocol):
    per_sample: bool


class FinishesTogether(Protocol):
    def finish_all(self, tasks: Sequence[Task], kept: list[Any], scope: Scope) -> Rows | None: ...


class Cacheable(Protocol):
    def keeper(self) -> CacheableDecode: ...


class OffersEncoded(Protocol):
    def encoded(self) -> EncodedImages | EncodedTable: ...


class WrapsDataset(Protocol):
    dataset: Any


class KnowsItsCode(Protocol):
    own_code: bool
    gil_share: float | None


class Labelled(Protocol):
    def sample_labels(self) -> Array | None: ...

    def class_names(self) -> list[str] | None: ...


class NamesBatching(Protocol):
    batching: Batching


def _copy_hooks(origin: object, target: object, *hooks: type) -> None:
    """Give `target` the members of each Protocol that `origin` has in full."""
    for hook in hooks:
        members = [*vars(hook), *vars(hook).get("__annotations__", ())]
        names = [name for name in members if not name.startswith("_")]
        if all(hasattr(origin, name) for name in names):
            vars(target).update({name: getattr(origin, name) for name in names})


class _Adapted(Source):
    """A `Source` that holds the bound methods of a duck-typed one, so calls cost nothing extra."""

    def __init__(self, origin: Any) -> None:
        self._origin = origin
        for name in ("details", "sample_bytes", "blocks", "split", "reads", "decode"):
            if not hasattr(origin, name):
                raise UsageError(f"A source must have `{name}`. {type(origin).__name__} has none.")
            setattr(self, name, getattr(origin, name))
        _copy_hooks(origin, self, Divisible, ReadsSingly, DecodesTogether, Streams)
        _copy_hooks(origin, self, Cacheable, OffersEncoded, WrapsDataset, KnowsItsCode)
        _copy_hooks(origin, self, Labelled, NamesBatching)
        if hasattr(self, "stream"):
            self.stream_rows = self._stream  # type: ignore[method-assign]

    def _stream(self, task: Task, part: int, parts: int, scope: Scope, fetch: Fetch) -> Any:
        if hasattr(self._origin, "stream_in"):
            return self._origin.stream_in(task, scope, fetch)
        return self._origin.stream(task, part, parts, fetch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Adapted, (self._origin,)


def as_source(opened: object) -> Source:
    """Return what `Dataset.open` returned as a `Source`, adapting it if it is duck-typed."""
    if isinstance(opened, Source) and not hasattr(opened, "stream"):
        return opened
    return _Adapted(opened)


def keeper_of(source: Source) -> Keeper | None:
    """Return the source's `Keeper` if it has one, adapting it if it is duck-typed."""
    origin: object = source.keeper()
    if origin is None or isinstance(origin, Keeper):
        return origin
    keeper = Keeper()
    _copy_hooks(origin, keeper, CacheableDecode, KeptPerSample, FinishesTogether)
    return keeper
