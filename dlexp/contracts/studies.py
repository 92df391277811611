"""The options of the studies: commands that choose each job by the results so far."""

from typing import Annotated, Literal

from pydantic import Field

from dlexp.contracts.base import Part


class Payoff(Part):
    """The options of the payoff study, which treats the second swept storage as a cache of the
    first."""

    max_readers: Annotated[int, Field(ge=1, le=1024)] = 256
    min_gain: Annotated[float, Field(ge=0)] = 0.05


class Explain(Part):
    trial_s: Annotated[float, Field(gt=0)] = 1.5
    budget_s: Annotated[float, Field(gt=0)] = 32
    loaders: list[str] = Field(default_factory=lambda: ["pipeline"])
    """Options of the group `loader` to try in place of the user's."""


class Tune(Part):
    trial_s: Annotated[float, Field(gt=0)] = 1.5
    budget_s: Annotated[float, Field(gt=0)] = 120
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    accelerators: bool = False
    max_accelerators: Annotated[int, Field(ge=1, le=256)] = 16
    loaders: list[str] = Field(default_factory=lambda: ["pipeline", "torch"])
    """Options of the group `loader` to search, unless the user has chosen one."""


class Size(Part):
    accelerators: Annotated[int, Field(ge=1, le=1_000_000)] = 8
    per_node: Annotated[int, Field(ge=1, le=256)] = 8
    cores: Annotated[int, Field(ge=1)] | None = None
    """The cores of a planned node. Null stands for this machine's."""
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    """The memory of a planned node. Null stands for this machine's."""
    trial_s: Annotated[float, Field(gt=0)] = 2
    budget_s: Annotated[float, Field(gt=0)] = 60
    loaders: list[str] = Field(default_factory=lambda: ["pipeline"])


class Probe(Part):
    """The options that make a job a short trial of one stage. `explain` and `tune` set them."""

    stage: Literal["whole", "load", "read", "decode", "transfer", "step", "store"]
    first: Annotated[int, Field(ge=0)]
    """The row of its share at which a rank starts reading."""
    rows: Annotated[int, Field(ge=1)]
    warm_up_rows: Annotated[int, Field(ge=1)]
    readers: Annotated[int, Field(ge=1)] = 1
    """The number of reads that a rank keeps in flight, in the probe `store`."""
    read_share: Annotated[float, Field(gt=0, le=1)] = 1
    """The fraction of each read's bytes that the probe `store` asks for."""
