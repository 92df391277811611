"""What every axis may tell dlexp about itself: conflicts, remedies, tunable keys and figures."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from dlexp.contracts.base import Part

if TYPE_CHECKING:
    from dlexp.contracts.experiment import Experiment

Bottleneck = Literal["storage", "decode", "transfer", "step"]


@dataclass(frozen=True)
class Measured:
    """The measurements of a successful job. Totals are over all ranks and the summary's epochs."""

    experiment: "Experiment"
    ran: Mapping[str, str]
    """The `details` of the open parts."""
    samples: int
    seconds: float
    bytes_read: int | None
    counts: Mapping[str, int]
    """What parts added to `tally.counts`."""
    cpus: int
    """How many CPUs one rank can use."""
    workers_idle: bool
    """True if the workers left much CPU time unused, so that they waited for something else."""
    own_code_cpu_s: float = 0
    own_code_blocked_s: float = 0
    """The seconds that a user's code ran on a CPU, and that it waited for anything but a CPU."""


class Tunable(NamedTuple):
    """A whole-number key that `tune` moves by factors of two."""

    most: int
    kind: Literal["cpu", "io", "buffer"] = "cpu"
    """What the key counts. `cpu` and `io` are raised while CPUs are idle, and `buffer` always."""


class TrialChange(NamedTuple):
    """A key that short trials must run with another value, and the warning that says so."""

    key: str
    value: object
    warning: str


class Option(Part):
    """One option of a config group. The supervising process calls these methods: do no I/O."""

    tunable_keys: ClassVar[Mapping[str, Tunable]] = {}
    """The keys that `tune` may move, by their names within the group, in the order to try."""

    def check_conflicts(self, experiment: "Experiment") -> None:
        """Raise `UsageError` if this option does not go with the others. A sweep skips the job."""

    def suggest_remedies(self, bottleneck: Bottleneck, measured: Measured) -> Iterable[str]:
        """Yield overrides that may lift the bottleneck, the likeliest first.

        Those that belong together go in one string, such as "loader.workers=8 loader.prefetch=4".
        `explain` tries each, and reports only those that gain.
        """
        return ()

    def result_warnings(self, measured: Measured) -> Iterable[str]:
        """Yield a sentence for each way in which this option makes the figures mislead."""
        return ()

    def extra_figures(self, measured: Measured) -> Mapping[str, float]:
        """Return the option's own figures by title, for the tables, the result and MLflow."""
        return {}

    def trial_changes(self) -> Iterable[TrialChange]:
        """Yield what must differ in the short first passes of `explain` and `tune`."""
        return ()
