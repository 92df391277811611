"""Overrides that may lift each bottleneck, the likeliest first. Only a trial decides."""

from collections.abc import Iterator

from dlexp.results.schema import Result
from dlexp.results.statistics import others_share, steady

MOST_WORKERS = 64
_BUSY = 0.7


def cpus_of_a_rank(result: Result) -> int:
    return max(min(node.cpus // node.ranks for node in result.topology), 1)


def busy_share(result: Result) -> float | None:
    """How much the workers used of the CPUs that they could have had, beside other programs."""
    if (cpu := result.summary.cpu_s_per_sample) is None:
        return None
    workers = max(result.config["loader"]["workers"], 1)
    free = 1 - others_share(steady(result.epochs))
    could = sum(min(free * node.cpus, workers * node.ranks) for node in result.topology)
    return cpu * (result.summary.samples_per_s or 0) / could if could else None


def waits(result: Result) -> bool:
    """Whether the workers are often idle, so that more of them than CPUs may help."""
    return (busy_share(result) or 0) < _BUSY


def remedies(bottleneck: str, whole: Result, form: str | None) -> list[list[str]]:
    ideas = {"storage": _storage, "decode": _decode, "transfer": _transfer}.get(bottleneck)
    found = [*ideas(whole, form), *_overlap(whole)] if ideas else []
    return [words.split() for words in dict.fromkeys(found)]


def _more_workers(whole: Result) -> Iterator[str]:
    workers, cpus = whole.config["loader"]["workers"], cpus_of_a_rank(whole)
    counts = [cpus] if workers < cpus else []
    if waits(whole):
        counts += [min(max(workers, cpus) * factor, MOST_WORKERS) for factor in (4, 8)]
    ahead = "" if whole.config["loader"]["prefetch"] else " loader.prefetch=2"
    return (f"loader.workers={count}{ahead}" for count in counts if count > workers)


def _ours(whole: Result) -> Iterator[str]:
    loader, decoder = whole.config["loader"], whole.config["dataset"].get("decoder", "auto")
    words = ["loader=pipeline"] * ("readers" not in loader)
    words += ["dataset.decoder=turbo"] * (decoder not in ("auto", "turbo"))
    if words and loader["workers"] < cpus_of_a_rank(whole):
        words.append(f"loader.workers={cpus_of_a_rank(whole)}")
    if words:
        yield " ".join(words + ["loader.prefetch=2"] * (not loader["prefetch"]))


def _storage(whole: Result, form: str | None) -> Iterator[str]:
    loader = whole.config["loader"]
    if form == "tasks" and "readers" in loader:
        ahead = "" if loader["prefetch"] else " loader.prefetch=2"
        for readers in (max(4 * loader["readers"], 32), max(8 * loader["readers"], 128)):
            yield f"loader.readers={min(readers, 1024)}{ahead}"
        if "read_ahead_mb" in loader:
            yield f"loader.read_ahead_mb={4 * max(loader['read_ahead_mb'], 64):g}{ahead}"
        return
    if form != "opaque":
        yield from _ours(whole)
    yield from _more_workers(whole)


def _decode(whole: Result, form: str | None) -> Iterator[str]:
    dataset = whole.config["dataset"]
    if dataset.get("features") == "index":
        yield "dataset.features=host"
    if whole.options["sampler"] in ("pyg", "quiver"):
        yield "sampler=neighbor"
    yield from _ours(whole)
    yield from _more_workers(whole)
    if "readers" in whole.config["loader"] and dataset.get("transform") and waits(whole):
        yield f"loader.processes={whole.config['loader']['workers']}"  # it may hold the GIL
    elif whole.ran.get("decoder", "turbo") != "turbo":
        yield "dataset.decoder=turbo"


def _transfer(whole: Result, form: str | None) -> Iterator[str]:
    dataset = whole.config["dataset"]
    if dataset.get("normalise"):
        yield f"dataset.normalise={'host' if dataset['normalise'] == 'device' else 'device'}"
    if whole.config["device"].get("prefetch") == 0:
        yield "device.prefetch=2"
    if dataset.get("features") in ("index", "host"):
        yield "dataset.features=cached"
    yield from _ours(whole)  # it fills pinned memory


def _overlap(whole: Result) -> Iterator[str]:
    loader = whole.config["loader"]
    if not (loader["workers"] and loader["prefetch"]):
        yield f"loader.workers={loader['workers'] or cpus_of_a_rank(whole)} loader.prefetch=2"
