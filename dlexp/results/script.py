"""What a result holds of each DataLoader of a watched script. docs/watch.md defines the fields."""

from typing import Any, Literal

from dlexp.results.record import Record


class Cost(Record):
    name: str
    kind: str
    share: float
    cpu_ms: float
    blocked_ms: float


class Cause(Record):
    kind: str
    text: str


class LoaderRank(Record):
    rank: int
    batches: int
    wait_share: float | None
    step_ms: float | None
    fetch_ms: float | None


class ScriptLoader(Record):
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
