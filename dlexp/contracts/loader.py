"""What a loader promises."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import Field, field_validator

from dlexp.contracts.base import (
    Allocate,
    Batch,
    Part,
    Task,
)
from dlexp.contracts.dataset import (
    Source,
)
from dlexp.contracts.storage import Store
from dlexp.host import auto_workers
from dlexp.tally import Tally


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
    device: str = "cpu"
    own_code: bool = False
    """Whether decoding runs a user's code, which may draw from the global random generators."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Keys to check after each read, with their `Store.versions` when they were listed."""
    scratch: str | None = None
    """A folder for the workers' temporary files, which goes even if this process is killed."""
    workers: int = 1
    """How many threads may share a `Streamed` task."""

    @property
    def divisible(self) -> bool:
        return getattr(self.source, "divisible", False)


class Tasks(Protocol):
    """One rank's epoch. Iterating it ends early when `duration_s` is up."""

    rows: int
    rank: int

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
    ordered = True
    """Whether its first rows are the plan's first, so that an epoch cut short can be audited."""
    elsewhere = False
    """Whether it works in processes whose CPU time and memory are out of sight."""
    times_out = False
    """Whether no wait in `batches` can outlast `stall_timeout_s`. Others get a watchdog."""
    passing_processes = False
    """Whether it starts and ends processes within an epoch, whose CPU time nobody collects."""

    @property
    def has_worker_processes(self) -> bool:
        """Whether any are running now. A process that is forked meanwhile cannot use the loader."""
        return False

    @abstractmethod
    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        """Run the tasks, taking them only as needed, and pass errors on.

        `tally` is complete once the generator ends. Closing it early stops the work.
        """

    @abstractmethod
    def close(self) -> None: ...


class Loader(Part):
    prefers: ClassVar[Mapping[str, str]] = {}
    encodings: ClassVar[tuple[str, ...]] = ()
    """Those that it takes in the form `encoded`."""

    workers: Annotated[int, Field(ge=0, le=1024)] = "auto"  # type: ignore[assignment]
    batch_size: Annotated[int, Field(ge=1)] = 64
    prefetch: Annotated[int, Field(ge=0, le=1024)] = 2
    drop_last: bool = False

    @field_validator("workers", mode="before")
    @classmethod
    def _one_per_cpu(cls, value: Any) -> Any:
        return auto_workers() if value == "auto" else value

    @property
    def forms(self) -> tuple[str, ...]:
        """The forms of dataset that it takes."""
        return ("tasks",)

    @abstractmethod
    def open(self, work: Work) -> Feed:
        """Get ready, but read and decode nothing."""
