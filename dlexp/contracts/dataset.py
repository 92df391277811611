"""What a dataset promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol

import numpy as np
from pydantic import Field

from dlexp.contracts.base import (
    ENDLESS,
    Bytes,
    Context,
    Part,
    Ranges,
    Read,
    Rows,
    Task,
)
from dlexp.contracts.device import Finish, Port
from dlexp.contracts.storage import Store
from dlexp.errors import Impossible
from dlexp.index import Array, Index
from dlexp.memory import page_aligned
from dlexp.tally import Tally


class Scope(Protocol):
    """What a loader hands to `Source.decode`."""

    epoch: int
    tally: Tally
    """Its stopwatch is running. Time that is not charged to another stage counts as `decode`."""

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Memory for the task's rows of one column, each of `shape`.

        Where it can be, this is the batch's own memory, and returning it saves a copy.
        """

    def buffer(self, size: int) -> Array:
        """Bytes for what is not a column. Where it can be, this memory is reused."""


@dataclass(slots=True)
class PlainScope:
    """A `Scope` of fresh memory, which is no batch's."""

    epoch: int
    tally: Tally
    rows: int = 1

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty((self.rows, *shape), dtype)

    def buffer(self, size: int) -> Array:
        return page_aligned(size)


class Keeper(Protocol):
    """A source's `decode` in two halves, for the decoded cache.

    It may have `per_sample = True`, if what it keeps is a list with an entry for each sample. The
    cache then serves a task however the samples were grouped when they were kept.
    """

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[Any, int]:
        """The deterministic part of the work, and its size."""

    def finish(self, task: Task, kept: Any, scope: Scope) -> Rows:
        """The task's rows. `kept` is left as it is."""


class Source(Protocol):
    """An indexed dataset. It does no I/O. Picklable and thread-safe.

    It may also have:

    - `divisible = True`, if a part of a task costs only its share. Tasks then end where batches do.
    - `decode_all(tasks, data, scope)`: several tasks' rows at once, or None.
    - what `Streams` has, if `split` gives `Streamed` tasks.
    - `keeper()`, which returns a `Keeper` and is called during start-up.
    """

    @property
    def details(self) -> dict[str, str]:
        """What actually runs where the config says `auto`, for the result."""

    @property
    def sample_bytes(self) -> int | None:
        """The decoded size of a sample, if known beforehand."""

    def blocks(self) -> Ranges:
        """All ids, in runs that are best read together: a file, a row group or a shard."""

    def split(self, start: int, stop: int) -> Iterable[Task]:
        """Cut a range of ids, all in one block, into tasks."""

    def reads(self, task: Task) -> Sequence[Read]: ...

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        """The task's rows, from the bytes of its reads. Bad data raises `SampleError`."""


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
        """The task's rows in order, with `id` and one part's columns. Pieces may be empty."""


class Whole:
    """Part of a `Source` that reads nothing, and makes a batch at a time from a `Picked` task.

    Loaders do not cut or join its batches.
    """

    sample_bytes = None

    def split(self, start: int, stop: int) -> Iterable[Task]:
        return (Task(start, stop),)

    def reads(self, task: Task) -> Sequence[Read]:
        return ()


@dataclass(frozen=True)
class Opaque(Whole, ABC):
    """The `Source` of a dataset that reads and collates for itself."""

    length: int | None
    iterable: bool
    thread_safe: bool

    @abstractmethod
    def load(self, ids: Sequence[int], tally: Tally, skip_bad: bool) -> Rows | None:
        """One batch of a map-style dataset: `id`, and `data` as the user collates it."""

    @abstractmethod
    def stream(self, batch_size: int, drop_last: bool) -> Iterator[tuple[Rows, Tally]]:
        """The batches of an iterable dataset. Every id is -1."""

    def refuse_iterable(self, loader: str) -> None:
        if self.iterable:
            raise Impossible(f"loader={loader} cannot split an iterable dataset. Use loader=torch.")

    @property
    def details(self) -> dict[str, str]:
        return {"style": "iterable" if self.iterable else "map"}

    def blocks(self) -> Ranges:
        if self.iterable:
            return Ranges(np.array([0]), np.array([self.length or ENDLESS]))
        ids = np.arange(self.length or 0)
        return Ranges(ids, ids + 1)

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        raise TypeError("An opaque source loads whole batches.")


class ImageRecipe(Protocol):
    @property
    def train(self) -> bool: ...
    @property
    def resize(self) -> int: ...
    @property
    def crop(self) -> int: ...
    @property
    def affine(self) -> Array:
        """From a grey level to the output: each channel's factor, and then its offset."""

    @property
    def normalise(self) -> bool: ...

    def view(self, width: int, height: int, epoch: int, sample: int) -> Any:
        """`across` and `down`, each (start, length, resized, origin), and `flip`."""


@dataclass(frozen=True)
class EncodedImages:
    """What `encoded()` of a source gives to a loader that reads for itself."""

    index: Index
    """A key and a `label` for each id."""
    render: Callable[[Any, int, int], Array]
    """From an RGB Pillow image, its id and the epoch to the sample."""
    recipe: ImageRecipe | None
    """None with a user's transform."""
    shards: tuple[str, ...] = ()
    """The keys of tar files. The index then has each id's `shard`, and its key is the member's."""
    open: Callable[[Bytes, int], Any] | None = None
    """From a file's bytes and its id to the RGB Pillow image, within the dataset's limits."""


@dataclass(frozen=True)
class EncodedTable:
    keys: list[str]
    columns: list[str]
    convert: Callable[[Any], Rows]
    """From an Arrow table to rows, which lack `id`."""


class Synthetic(Part):
    """A recipe for made-up data. A file's content does not depend on `count`."""

    count: Annotated[int, Field(ge=1)]

    @abstractmethod
    def keys(self) -> list[str]: ...

    @abstractmethod
    def content(self, position: int) -> bytes:
        """The bytes of `keys()[position]`. Deterministic and thread-safe."""


class Dataset(Part):
    forms: ClassVar[tuple[str, ...]] = ("tasks",)
    """Any of `tasks`, `encoded` (its source has `encoded()`) and `opaque` (it is an `Opaque`)."""
    batch_size: ClassVar[int] = 64
    """What `loader.batch_size=auto` stands for."""
    window: ClassVar[int] = 65_536
    """What `sampler.window=auto` stands for, if blocks have several rows."""
    encoding: ClassVar[str] = ""
    """In the form `encoded`: `images`, `shards` or `table`."""
    is_graph: ClassVar[bool] = False

    companions: ClassVar[tuple[str, ...]] = ()
    """A pattern that chooses a file also chooses those with such an ending added to its name."""

    path: Annotated[str, Field(min_length=1)] | None = None
    limit: Annotated[int, Field(ge=1)] | None = None
    subset: Literal["first", "random"] = "first"
    synthetic: Synthetic | None = None

    @property
    def own_code(self) -> str | None:
        """The user's code that it runs, named for messages. Its random draws are then seeded."""
        return None

    def index_options(self) -> str:
        """The options that `index` depends on. Jobs that agree on them share one listing."""
        return self.model_dump_json(exclude={"limit", "subset", "synthetic"})

    @abstractmethod
    def index(self, store: Store) -> Index:
        """List the data: the same samples and labels on every storage. None is an error.

        Files that cannot be indexed raise `BadFiles`, all at once.
        """

    @abstractmethod
    def open(self, index: Index, context: Context) -> Source:
        """Do the imports and compiling here, where they are timed as start-up."""

    def on_device(self, source: Source, port: Port) -> Finish | None:
        """The part of its work that the dataset leaves until a batch is on the device."""
        return None
