"""What each axis of an experiment promises the others.

Each axis has a `Part`: validated options, built from a config group. Making one does no I/O and
imports nothing heavy, so a bad config is refused at once. Its `open` returns the object that
does the work, in the process that measures.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from dlexp.errors import UsageError, require
from dlexp.host import usable_cpus
from dlexp.index import Array, Index
from dlexp.tally import Tally

STALL_TIMEOUT_S = 120
WHOLE = -1
"""The length of a read of all of a key, whose size is not known."""
COLUMN = "columns/"
"""Rows with such a name appear in a batch under `columns`."""
ENDLESS = 2**62
"""The length of a dataset that does not tell its own."""
Bytes = bytes | memoryview
Batch = dict[str, Any]
"""Tensors by name, one row per sample. `id` holds int64 positions in the dataset's index."""
Rows = dict[str, Any]
"""A decoded task: NumPy arrays, CPU tensors or Arrow arrays by name, `id` among them."""
Allocate = Callable[[int], Array]
"""Returns that many bytes of host memory, as uint8."""


class Task(NamedTuple):
    """The ids `start` to `stop - 1`: the smallest unit that decodes alone."""

    start: int
    stop: int


class Read(NamedTuple):
    key: str
    offset: int
    length: int
    origin: str = ""
    """What named the key, for messages."""


class Ranges(NamedTuple):
    """Runs of ids, in order: run i is `starts[i]` to `stops[i] - 1`. Both arrays are int64."""

    starts: Array
    stops: Array

    @property
    def rows(self) -> int:
        return int((self.stops - self.starts).sum())

    def cut(self, first: int, last: int) -> "Ranges":
        """The runs that hold rows `first` to `last - 1`, counting along the runs."""
        lengths = self.stops - self.starts
        before = lengths.cumsum() - lengths
        starts = self.starts + (first - before).clip(0, lengths)
        stops = self.starts + (last - before).clip(0, lengths)
        return Ranges(starts[stops > starts], stops[stops > starts])


class Part(BaseModel):
    """Options that validate themselves. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = str(cls.model_fields[info.field_name or ""].annotation)
        if isinstance(value, bool) and "bool" not in kind and "Any" not in kind:
            raise ValueError("true and false are not values of this key")
        return value

    def check(self) -> None:
        """Raise `UsageError` if values that are each valid do not go together.

        A sweep reports such a job as failed and runs the others.
        """


@dataclass(frozen=True)
class Context:
    """What parts need to know of each other."""

    seed: int
    prefers: Mapping[str, str]
    """The loader's choice for settings that the user left at `auto`."""


# Storage


class CacheBytes(NamedTuple):
    """What one server of a caching store has served so far, by where it got it."""

    cached: int
    fetched: int


class Store(ABC):
    """One folder of a storage. Keys are relative to it and use `/`.

    Picklable and thread-safe. It connects on first use, in each process.
    """

    always_cached: ClassVar[bool] = False
    """Whether it is a cache that fails on a miss, so that every byte read is a hit."""

    @abstractmethod
    def where(self, key: str = "") -> str:
        """The folder or key as the user would write it, for messages."""

    @abstractmethod
    def list(self, ignore: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        """Every key with its size, in any order, less those with a path component to `ignore`."""

    @abstractmethod
    def read(self, read: Read, into: memoryview | None = None, tally: Tally | None = None) -> Bytes:
        """All the bytes of the range, or an error: `SampleError` if just this key is at fault.

        A remote store counts its `requests` and `retries` in `tally`, and names the `server`.
        """

    def read_whole(self, key: str, memory: Allocate, tally: Tally) -> Bytes:
        """Like `read`, for a key that was never listed."""
        raise UsageError(f"The storage of {self.where()} reads only what it has listed.")

    def file_size(self) -> int | None:
        """Its size, if the path names one file and no folder. That file's key is ""."""
        return None

    def write(self, key: str, data: bytes) -> None:
        """Store a whole key, or nothing."""
        raise UsageError(f"{self.where()} is read-only.")

    def local_path(self, key: str) -> str | None:
        """The file through which this machine's page cache holds the key, if there is one."""
        return None

    @property
    def details(self) -> dict[str, str]:
        """What actually runs, for the result."""
        return {}

    def preload(self) -> None:  # noqa: B027
        """Do the imports, but start nothing: workers may yet be forked."""

    def connect(self) -> None:  # noqa: B027
        """Make this process's client now, and not in the first read."""

    def prepare(self, progress: Callable[[int], None]) -> bool:
        """Load the folder into the store's own cache, if reads need that. Return whether it did."""
        return False

    def cache_counters(self) -> dict[str, CacheBytes]:
        """By server, if the store has a cache of its own that counts."""
        return {}


class Storage(Part):
    address_keys: ClassVar[tuple[str, ...]] = ("endpoint",)

    root: str | None = None
    delay_ms: Annotated[float, Field(ge=0)] = 0

    def addresses(self) -> list[str]:
        """The keys that are set and say where a server is."""
        return [key for key in self.address_keys if getattr(self, key, None)]

    def listing_options(self) -> str:
        """Jobs that agree on these, and on the folder, share one listing."""
        return self.model_dump_json(exclude={"delay_ms", "client", "retries", "timeout_s"})

    @abstractmethod
    def open(self, path: str, stall_timeout_s: float = STALL_TIMEOUT_S) -> Store:
        """The folder that `dataset.path` names. No I/O; a path of the wrong kind is refused."""


class Served(Storage):
    """A storage that can be tried on a server which dlexp starts on this machine."""

    local_servers: ClassVar[tuple[str, ...]]
    """Names from `demo.servers`. The first that is installed runs."""

    local: bool = False

    def check(self) -> None:
        if self.local and (given := self.addresses()):
            raise UsageError(
                f"storage.local=true starts a server, and storage.{given[0]} names one. "
                "Leave one of them out."
            )


# Dataset


class Scope(Protocol):
    """What a loader hands to `Source.decode`."""

    epoch: int
    tally: Tally
    """Its stopwatch is running. Time that is not charged to another stage counts as `decode`."""

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Memory for the task's rows of one column, each of `shape`.

        Where it can be, this is the batch's own memory, and returning it saves a copy.
        """


class Source(Protocol):
    """An indexed dataset. It does no I/O. Picklable and thread-safe."""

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


@dataclass(frozen=True)
class Opaque(ABC):
    """The `Source` of a dataset that reads and collates for itself."""

    length: int | None
    iterable: bool
    thread_safe: bool
    sample_bytes = None

    @abstractmethod
    def load(self, ids: Sequence[int], tally: Tally, skip_bad: bool) -> Rows | None:
        """One batch of a map-style dataset: `id`, and `data` as the user collates it."""

    @abstractmethod
    def stream(self, batch_size: int, drop_last: bool) -> Iterator[tuple[Rows, Tally]]:
        """The batches of an iterable dataset. Every id is -1."""

    def refuse_iterable(self, loader: str) -> None:
        if self.iterable:
            raise UsageError(f"loader={loader} cannot split an iterable dataset. Use loader=torch.")

    @property
    def details(self) -> dict[str, str]:
        return {"style": "iterable" if self.iterable else "map"}

    def blocks(self) -> Ranges:
        if self.iterable:
            return Ranges(np.array([0]), np.array([self.length or ENDLESS]))
        ids = np.arange(self.length or 0)
        return Ranges(ids, ids + 1)

    def split(self, start: int, stop: int) -> Iterable[Task]:
        return (Task(start, stop),)

    def reads(self, task: Task) -> Sequence[Read]:
        return ()

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        raise TypeError("An opaque source loads whole batches.")


class EncodedImages(NamedTuple):
    """What `encoded()` of a source gives to a loader that reads for itself."""

    index: Index  # type: ignore[assignment]
    """A key and a `label` for each id."""
    render: Callable[[Any, int, int], Array]
    """From an RGB Pillow image, its id and the epoch to the sample."""


class EncodedTable(NamedTuple):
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

    path: Annotated[str, Field(min_length=1)] | None = None
    limit: Annotated[int, Field(ge=1)] | None = None
    subset: Literal["first", "random"] = "first"
    synthetic: Synthetic | None = None

    def index_options(self) -> str:
        """The options that `index` depends on. Jobs that agree on them share one listing."""
        return self.model_dump_json(exclude={"limit", "subset", "synthetic"})

    @abstractmethod
    def index(self, store: Store) -> Index:
        """List the data: the same samples and labels on every storage. None is an error."""

    @abstractmethod
    def open(self, index: Index, context: Context) -> Source:
        """Do the imports and compiling here, where they are timed as start-up."""


# Sampler


class Sampler(Part):
    tail: Literal["auto", "keep", "drop", "pad"] = "auto"
    shuffles: ClassVar[bool] = True

    def mixing(self, blocks: Ranges) -> int:
        """Among how many decoded samples the loader is to shuffle."""
        return 0

    @abstractmethod
    def order(self, blocks: Ranges, seed: int, epoch: int) -> Ranges:
        """The blocks in the epoch's order. A pure function; ranks take consecutive shares."""


# Loader


@dataclass(frozen=True)
class Work:
    """What a loader is to read and decode. Picklable."""

    source: Source
    store: Store
    allocate: Allocate
    skip_bad: bool
    stall_timeout_s: float
    samples: int
    """The most that an epoch can have."""
    delay_s: float = 0
    """Added to each read."""
    grouped: bool = False
    """Whether tasks have many rows."""
    window: int = 0
    seed: int = 0
    profile: bool = False


class Tasks(Protocol):
    """One rank's epoch. Iterating it ends early when `duration_s` is up."""

    rows: int

    def __iter__(self) -> Iterator[Task]: ...

    def overdue(self) -> bool:
        """For a loader that takes all tasks at the start, or none: whether to stop."""

    def cut_short(self, delivered: int) -> None:
        """Such a loader stopped, after the first rows."""


class Feed(ABC):
    """An open loader. Its memory is bounded, and it never overwrites a batch that is in use."""

    audit: Literal["ids", "count", "none"] = "ids"
    """What can be checked of its batches. Below `ids`, every id is -1."""
    details: Mapping[str, str] = {}
    """What actually runs, for the result."""
    elsewhere = False
    """Whether it works in processes whose CPU time and memory are out of sight."""
    passing_processes = False
    """Whether it starts and ends processes within an epoch, whose CPU time nobody collects."""

    @abstractmethod
    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        """Run the tasks, taking them only as needed, and pass errors on.

        `tally` is complete once the generator ends. Closing it early stops the work.
        """

    @abstractmethod
    def close(self) -> None: ...


class Loader(Part):
    prefers: ClassVar[Mapping[str, str]] = {}

    workers: Annotated[int, Field(ge=0, le=1024)] = "auto"  # type: ignore[assignment]
    batch_size: Annotated[int, Field(ge=1)] = 64
    prefetch: Annotated[int, Field(ge=0, le=1024)] = 2
    drop_last: bool = False

    @field_validator("workers", mode="before")
    @classmethod
    def _one_per_cpu(cls, value: Any) -> Any:
        return min(usable_cpus(), 16) if value == "auto" else value

    @property
    def forms(self) -> tuple[str, ...]:
        """The forms of dataset that it takes."""
        return ("tasks",)

    @abstractmethod
    def open(self, work: Work) -> Feed:
        """Get ready, but read and decode nothing."""


# Device and step


class Port(Protocol):
    """One rank's open device."""

    @property
    def details(self) -> dict[str, str]: ...

    @property
    def allocate(self) -> Allocate:
        """A picklable source of the host memory that this device copies from best."""

    def feed(self, batches: Iterator[Batch], tally: Tally) -> Iterator[Batch]:
        """The batches on the device, timed as `transfer`. `id` stays on the host."""

    def wait(self) -> None:
        """Return when the device has finished all its work."""


class Device(Part):
    @abstractmethod
    def open(self) -> Port:
        """An absent device is an error."""


class Step(Part):
    @abstractmethod
    def open(self) -> Callable[[Batch], None] | None:
        """What the trainer does with each batch, or None for nothing at all."""


# The whole


class Tracking(Part):
    enabled: bool = True
    uri: Annotated[str, Field(min_length=1)] = "sqlite:///mlflow.db"
    experiment: Annotated[str, Field(min_length=1)] = "dlexp"


class Payoff(Part):
    """Makes a sweep over two storages a study of the second as a cache of the first."""

    max_readers: Annotated[int, Field(ge=1, le=1024)] = 256
    min_gain: Annotated[float, Field(ge=0)] = 0.05


class Experiment(Part):
    """One job's config: a part for each axis, and the top-level keys."""

    dataset: Dataset
    storage: Storage
    loader: Loader
    device: Device
    sampler: Sampler
    step: Step
    epochs: Annotated[int, Field(ge=1)] = 3
    repeats: Annotated[int, Field(ge=1)] = 1
    ranks: Literal["auto", 1] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    duration_s: Annotated[float, Field(gt=0)] | None = None
    cache: Literal["keep", "cold"] = "keep"
    on_error: Literal["fail", "skip"] = "fail"
    stall_timeout_s: Annotated[float, Field(gt=0, le=1e6)] = STALL_TIMEOUT_S
    tracking: Tracking = Field(default_factory=Tracking)
    profile: bool = False
    payoff: Payoff | None = None

    @property
    def form(self) -> str | None:
        """The form in which the loader takes the dataset."""
        return next((form for form in self.dataset.forms if form in self.loader.forms), None)

    def check(self) -> None:
        for _, part in self:
            if isinstance(part, Part):
                part.check()
        if self.profile:
            require("profile", "pyinstrument")
        if self.form is None:
            raise UsageError(
                f"This loader takes the form {' or '.join(self.loader.forms)}, and this "
                f"dataset offers {' or '.join(self.dataset.forms)}. Use loader=torch."
            )
        if self.form != "tasks" and self.storage.delay_ms:
            raise UsageError("storage.delay_ms cannot delay reads that dlexp does not make itself.")
        if self.form == "opaque" and self.cache == "cold":
            raise UsageError("cache=cold cannot tell which files your dataset reads. Use keep.")
        if self.dataset.path is None and self.dataset.synthetic is None and self.form != "opaque":
            raise UsageError("This dataset has no synthetic data. Set dataset.path.")
        if self.dataset.path is None and self.storage.root is not None:
            raise UsageError(
                "storage.root needs a path under it. Set dataset.path, if only to '.'."
            )
        if self.dataset.path is None and (given := self.storage.addresses()):
            raise UsageError(
                f"storage.{given[0]} needs the place of the data there. Set dataset.path; "
                "`dlexp generate` with the same keys fills an empty one with synthetic data."
            )
