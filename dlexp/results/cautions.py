"""Warnings on figures that would mislead. Each names its remedy."""

from collections.abc import Iterator

from dlexp.results.schema import Result
from dlexp.results.statistics import steady

SHORT_EPOCH_S = 1.0
FEW_BATCHES = 10
NOISY = 0.10
BUSY_MACHINE = 0.10


def cautions(result: Result) -> Iterator[str]:
    used, summary = steady(result.epochs), result.summary
    seconds, batches = min(e.seconds for e in used), min(e.batches for e in used)
    if seconds < SHORT_EPOCH_S or batches < FEW_BATCHES:
        yield (
            f"An epoch of {seconds:.2f} s and {batches} batch(es) is too short: its start and end "
            f"dominate. Use enough data for {SHORT_EPOCH_S:g} s and {FEW_BATCHES} batches."
        )
    workers, cpus = result.config["loader"]["workers"], result.environment.cpus
    if workers > cpus:
        yield (
            f"{workers} workers share {cpus} usable CPU(s). That helps only while they wait for "
            "storage, and stage times include their wait for a CPU."
        )
    if used[0].epoch == 0:
        yield "The summary is of first epochs, which include starting workers. Raise epochs."
    spread = (summary.samples_per_s_stdev or 0) / (summary.samples_per_s or 1)
    if spread > NOISY:
        yield f"Throughput varied by {spread:.0%}. Quiet the machine, or raise repeats."
    other = max(e.other_cpu_share or 0 for e in used)
    if other > BUSY_MACHINE and seconds >= SHORT_EPOCH_S:
        yield f"Other programs took up to {other:.0%} of the CPUs. Stop them and run again."
    worst = max(result.epochs, key=lambda e: e.audit.skipped)
    if worst.skipped:
        yield f"{worst.audit.skipped} sample(s) skipped. First: {worst.skipped[0].reason}"


def remarks(result: Result) -> Iterator[str]:
    if all(e.cache == "warm" for e in steady(result.epochs)):
        yield "The data was in the page cache, so storage was not measured. cache=cold does that."
