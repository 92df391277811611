"""The answer of `dlexp size`. docs/sizing.md defines the fields."""

from dlexp.results.record import Record


class Range(Record):
    low: float
    value: float
    high: float
    extrapolated: bool = False
    """Whether it is for a higher rate than any trial ran at."""

    def times(self, factor: float, extrapolated: bool | None = None) -> "Range":
        scaled = {name: getattr(self, name) * factor for name in ("low", "value", "high")}
        return Range(
            **scaled, extrapolated=self.extrapolated if extrapolated is None else extrapolated
        )


class Needs(Record):
    """What keeps some number of accelerators busy."""

    samples_per_s: Range
    cores: Range | None
    memory_bytes: Range | None
    bytes_per_s: Range | None
    requests_per_s: Range | None
    reads_in_flight: Range | None


class Hardware(Needs):
    """For one choice of settings. Its own figures are the whole cluster's."""

    overrides: list[str]
    per_accelerator: Needs
    per_node: Needs
    feeds: dict[str, float]
    """How many accelerators each resource of this machine and store is enough for."""
    limit: str
    node_samples_per_s: float
    """What one node would deliver with `cores_per_node`."""


class Sizing(Hardware):
    accelerators: int
    accelerators_per_node: int
    cores_per_node: int
    best: Hardware | None = None
