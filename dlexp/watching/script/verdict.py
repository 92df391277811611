"""Choose the changes to try on a script's loader, and give the verdict of `explain`."""

from collections.abc import Iterator

from dlexp.errors import DlexpError
from dlexp.results.schema import Verdict
from dlexp.results.script import ScriptLoader
from dlexp.studies.gains import WORTHWHILE, Change, GainSearch
from dlexp.watching.script.causes import steady_costs
from dlexp.watching.script.paused import COMPILE
from dlexp.watching.share import NEGLIGIBLE

_MOST_WORKERS = 32


def verdict_of(search: GainSearch, loader: ScriptLoader, step_ceiling: float, cpus: int) -> Verdict:
    """Run the trials, and return the bottleneck and the changes that gain.

    Args:
        search: A new search over the script's trials.
        loader: What was seen of the main loader before the pause.
        step_ceiling: The samples a second that all ranks would take if they never waited.
        cpus: How many CPUs one rank has.
    """
    search.measure(())
    if not search.speeds:
        raise DlexpError(search.warnings[0])
    is_fed = search.rate() * WORTHWHILE > step_ceiling
    if not is_fed:
        search.try_changes(_changes(loader, step_ceiling / len(loader.ranks), cpus))
    verdict = Verdict(
        bottleneck="step",
        samples_per_s=search.rate(),
        ceilings={"step": step_ceiling},
        suggestions=search.suggestions(),
    )
    if not is_fed and (loader.causes or verdict.suggestions):
        is_blocked = sum(cost.blocked_ms - cost.cpu_ms for cost in steady_costs(loader)) > 0
        verdict.bottleneck, verdict.setup_s = "storage" if is_blocked else "decode", loader.setup_s
    return verdict


def _changes(loader: ScriptLoader, demand: float, cpus: int) -> Iterator[Change]:
    """Yield what may help a rank that could take `demand` samples a second, the likeliest first."""
    settings, costs = loader.settings, steady_costs(loader)
    workers = settings["num_workers"]
    if (loader.wait_share or 0) >= NEGLIGIBLE:
        cpu_ms = sum(cost.cpu_ms for cost in costs)
        sample_ms = cpu_ms + sum(cost.blocked_ms for cost in costs)
        # More workers help until they keep either the CPUs or the step busy.
        for_cpus, for_step = cpus * sample_ms / max(cpu_ms, 1e-9), sample_ms / 1000 * demand
        useful = round(min(for_cpus, 1.5 * for_step + 1, _MOST_WORKERS))
        for count in sorted({useful, min(cpus, useful)}, reverse=True):
            if count > workers:
                yield (f"num_workers={count}",)
        images = sum(cost.share for cost in costs if cost.kind in ("decode", "transform"))
        if images > 0.3 and not settings["compiled"]:
            yield (COMPILE,)
    if workers and not settings["persistent_workers"]:
        yield ("persistent_workers=True",)
    if workers and settings["prefetch_factor"] < 8:
        yield ("prefetch_factor=8",)
