"""Collect the overrides that may lift a bottleneck, the likeliest first. Only a trial decides."""

from collections.abc import Iterator, Sequence

from dlexp.contracts import Bottleneck, Measured
from dlexp.studies.gains import Change
from dlexp.studies.trials import JobTrials


def remedies(
    bottleneck: Bottleneck, measured: Measured, trials: JobTrials, loaders: Sequence[str]
) -> list[Change]:
    """Return the changes that the parts suggest, and a switch to each of `loaders`."""
    if bottleneck == "step":
        return []
    switches = list(_other_loaders(bottleneck, measured, trials, loaders))
    own = [
        remedy
        for option in measured.experiment.axes.values()
        for remedy in option.suggest_remedies(bottleneck, measured)
    ]
    found = [*own, *switches] if bottleneck == "transfer" else [*switches, *own]
    return [tuple(remedy.split()) for remedy in dict.fromkeys(found)]


def _other_loaders(
    bottleneck: Bottleneck, measured: Measured, trials: JobTrials, loaders: Sequence[str]
) -> Iterator[str]:
    """Yield the overrides for each loader, with its fastest decoding and a worker for each CPU."""
    experiment = measured.experiment
    if bottleneck == "storage" and experiment.form == "opaque":
        return  # such a dataset reads in the same way under every loader
    for name in loaders:
        if (job := trials.job([f"loader={name}"])) is None:
            continue
        other = job.experiment.loader
        words = experiment.dataset.fastest_overrides(other.prefers)
        if not isinstance(experiment.loader, type(other)):
            words = [f"loader={name}", *words]
        elif bottleneck == "storage":
            continue
        if words and experiment.loader.workers < measured.cpus:
            words = [*words, f"loader.workers={measured.cpus}"]
        if words:
            yield experiment.loader.with_prefetch(" ".join(words))
        if (
            words
            and measured.own_code_cpu_s
            and (more := other.fastest_overrides(experiment.dataset))
        ):
            yield experiment.loader.with_prefetch(" ".join(words + more))
