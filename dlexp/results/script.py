"""The result's records for each DataLoader of a watched script. docs/watch.md has the fields."""

from typing import Any, Literal

from dlexp.results.record import Record


class Cost(Record):
    """The time that one named step of loading takes for a sample."""

    name: str
    kind: str
    share: float
    cpu_ms: float
    blocked_ms: float


class Cause(Record):
    """One reason why the loop waits."""

    kind: str
    text: str


class LoaderRank(Record):
    """One rank's figures for one loader."""

    rank: int
    batches: int
    wait_share: float | None
    step_ms: float | None
    fetch_ms: float | None


class ScriptLoader(Record):
    """The figures of one DataLoader, over all its passes and ranks."""

    where: str
    role: Literal["training", "validation"] | None
    main: bool = False
    settings: dict[str, Any]
    batches: int
    samples: int
    seconds: float
    wait_share: float | None
    step_ms: float | None
    startup_s: list[float]
    setup_s: float | None
    costliest: list[Cost]
    ranks: list[LoaderRank]
    causes: list[Cause] = []
