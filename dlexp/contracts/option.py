"""The base class of every option, through which it reports conflicts, advice and figures."""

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
    """The counters that the parts added to `tally.counts`, by name."""
    cpus: int
    """The number of CPUs that one rank can use."""
    workers_idle: bool
    """True if the workers left much CPU time unused, so that they waited for something else."""
    own_code_cpu_s: float = 0
    own_code_blocked_s: float = 0
    """The seconds that a user's code ran on a CPU, and that it waited for anything but a CPU."""


class Tunable(NamedTuple):
    """A whole-number key that `tune` moves by factors of two."""

    most: int
    kind: Literal["cpu", "io", "buffer"] = "cpu"
    """The resource that the key sets. `tune` raises a `cpu` or `io` key well past the number of
    CPUs only while the workers wait, and a `buffer` key whenever memory allows."""


class TrialChange(NamedTuple):
    """A key that short trials must run with another value, and the warning that says so."""

    key: str
    value: object
    warning: str


class Option(Part):
    """The base class of an option in a config group, such as `loader=torch`.

    The supervising process calls these methods, so they must do no I/O.
    """

    tunable_keys: ClassVar[Mapping[str, Tunable]] = {}
    """The keys that `tune` may move, by their names within the group, in the order to try."""

    def check_conflicts(self, experiment: "Experiment") -> None:
        """Raise `UsageError` if this option does not go with the others. A sweep skips the job.

        Args:
            experiment: The whole config of the job.

        Example:
            if experiment.sampler.shuffles:
                raise UsageError("This loader cannot shuffle. Use sampler=sequential.")
        """

    def suggest_remedies(self, bottleneck: Bottleneck, measured: Measured) -> Iterable[str]:
        """Yield overrides that may lift the bottleneck, the likeliest first.

        `explain` tries each, and reports only those that gain. Overrides that belong together go in
        one string.

        Args:
            bottleneck: The slowest stage: `storage`, `decode`, `transfer` or `step`.
            measured: The figures of the job that is being explained.

        Example:
            if bottleneck == "decode":
                yield "loader.workers=8 loader.prefetch=4"
        """
        return ()

    def result_warnings(self, measured: Measured) -> Iterable[str]:
        """Yield a sentence for each way in which this option makes the figures mislead.

        Args:
            measured: The figures of the finished job.

        Example:
            if measured.counts.get("reused"):
                yield "Some samples were not read again."
        """
        return ()

    def extra_figures(self, measured: Measured) -> Mapping[str, float]:
        """Return the option's own figures by title, for the tables, the result and MLflow.

        Args:
            measured: The figures of the finished job.

        Example:
            return {"Tokens per second": measured.counts["tokens"] / measured.seconds}
        """
        return {}

    def trial_changes(self) -> Iterable[TrialChange]:
        """Yield each key that needs another value in the short trials of `explain` and `tune`.

        Example:
            yield TrialChange("loader.decoded_cache", "none", "Trials ran without the cache.")
        """
        return ()
