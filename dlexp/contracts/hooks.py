"""What a source may offer beyond `Source`. Each offer is a Protocol, and `Hooks` finds them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from dlexp.contracts.base import Bytes, Read, Rows, Task
from dlexp.contracts.batching import Batching
from dlexp.contracts.encoded import EncodedImages, EncodedTable
from dlexp.contracts.source import Opaque, Scope, Source, Whole
from dlexp.index import Array

P = TypeVar("P")


class Divisible(Protocol):
    divisible: bool
    """True if part of a task costs only its share. Tasks are then cut where batches end."""


class ReadsSingly(Protocol):
    reads_singly: bool
    """True if its ids run from 0 without a gap, and it also takes `IdBatchTask`s of any ids.

    It is then shuffled sample by sample, planned and audited in constant memory.
    """


class DecodesTogether(Protocol):
    def decode_all(
        self, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], scope: Scope
    ) -> Rows | None:
        """Return the rows of several tasks at once, as `decode` would give them one by one.

        Return None if that cannot be done, or a sample is bad. The loader then calls `decode`.
        """


class CacheableDecode(Protocol):
    """A source's `decode` in two halves, for the decoded cache. Any decoding thread calls them."""

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[Any, int]:
        """Do the part that is the same in every epoch. Return what to keep, and its bytes.

        It must not refer to `data` or to memory from `scope`: the loader reuses both.
        """

    def finish(self, task: Task, kept: Any, scope: Scope) -> Rows:
        """Return the task's rows. Other epochs use `kept` again, so leave it unchanged."""


class Streams(Protocol):
    """A source whose `Streamed` tasks a loader takes piece by piece, in place of `decode`."""

    @property
    def stream_parts(self) -> int:
        """How many threads can share the work."""

    @property
    def usual_window(self) -> int | None:
        """The most rows that `sampler.window=auto` may stand for."""

    def stream(
        self, task: Task, part: int, parts: int, fetch: Callable[[Read], Bytes]
    ) -> Iterator[Rows]:
        """Yield the task's rows in order, in pieces that may be empty.

        `parts` threads call this at once, and each gives `id` and its own share of the columns,
        cut at the same rows. `fetch` reads from the store.
        """


class StreamsInScope(Protocol):
    def stream_in(self, task: Task, scope: Scope, fetch: Callable[[Read], Bytes]) -> Iterator[Rows]:
        """`Streams.stream` in one part, for a source that needs the epoch and the tally."""


class KeptPerSample(Protocol):
    per_sample: bool
    """True if a `CacheableDecode` keeps a list with one entry for each sample of the task.

    The cache can then serve a task however the samples were grouped when they were kept.
    """


class FinishesTogether(Protocol):
    def finish_all(self, tasks: Sequence[Task], kept: list[Any], scope: Scope) -> Rows | None:
        """Return several tasks' rows, from a `KeptPerSample` entry for each sample, or None."""


class KeptByVersion(Protocol):
    def version(self) -> object:
        """Return a value that changes when a `CacheableDecode` would keep something else."""


class FollowsChanges(Protocol):
    def follow_changes(self) -> None:
        """Look at the user's objects again, which a trainer may change between passes."""


class Cacheable(Protocol):
    def keeper(self) -> CacheableDecode:
        """Return the source's `decode` in two halves. It is called once, during start-up."""


class OffersEncoded(Protocol):
    def encoded(self) -> EncodedImages | EncodedTable:
        """Describe the data for a loader that reads for itself. The form `encoded` needs this."""


class WrapsDataset(Protocol):
    dataset: Any
    """The user's torch Dataset. A DataLoader's workers find it in `get_worker_info()`."""


class KnowsItsCode(Protocol):
    @property
    def own_code(self) -> bool:
        """False if none of the user's code is left to run, though the dataset names some."""

    @property
    def gil_share(self) -> float | None:
        """About how much of `decode` holds the GIL, if it only computes. None if it may wait."""


class Labelled(Protocol):
    def sample_labels(self) -> Array | None:
        """Return each id's class, or None if the samples would have to be read for that."""

    def class_names(self) -> list[str] | None:
        """Return the name of each class by its number, or None if classes have no names."""


class NamesBatching(Protocol):
    batching: Batching
    """How its rows become batches. Without it, they are stacked, or for a `Whole` passed on."""


def offered(candidate: object, protocol: Callable[[], P]) -> P | None:
    """Return `candidate` if it has every member of the Protocol, and else None.

    Unlike `isinstance` on Python 3.12, this also sees what `__getattr__` passes through.
    """
    names = [*vars(protocol), *vars(protocol).get("__annotations__", ())]
    if all(hasattr(candidate, name) for name in names if not name.startswith("_")):
        return cast(P, candidate)
    return None


@dataclass(frozen=True)
class Hooks:
    """All that a source offers, looked up once. None stands for what it does not offer."""

    divisible: bool
    reads_singly: bool
    together: DecodesTogether | None
    streams: Streams | None
    cacheable: Cacheable | None
    encoded: OffersEncoded | None
    wraps: WrapsDataset | None
    code: KnowsItsCode | None
    labelled: Labelled | None
    opaque: Opaque | None
    batching: Batching | None
    task_is_batch: bool
    """Whether each task decodes to one whole batch."""

    @property
    def iterable(self) -> bool:
        """Whether it is a user's IterableDataset, which has no ids and shards itself."""
        return self.opaque is not None and self.opaque.iterable

    @classmethod
    def of(cls, source: Source) -> "Hooks":
        divisible, named = offered(source, Divisible), offered(source, NamesBatching)
        batching, singly = named.batching if named else None, offered(source, ReadsSingly)
        return cls(
            divisible=divisible is not None and divisible.divisible,
            reads_singly=singly is not None and singly.reads_singly,
            together=offered(source, DecodesTogether),
            streams=offered(source, Streams),
            cacheable=offered(source, Cacheable),
            encoded=offered(source, OffersEncoded),
            wraps=offered(source, WrapsDataset),
            code=offered(source, KnowsItsCode),
            labelled=offered(source, Labelled),
            opaque=source if isinstance(source, Opaque) else None,
            batching=batching,
            task_is_batch=batching.task_is_batch if batching else isinstance(source, Whole),
        )
