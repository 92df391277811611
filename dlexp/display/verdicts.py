"""The sentences that conclude a run, a study or a sweep.

The console and the report both take them from here, and they depend only on stored results. So a
report says what the console said, also when `dlexp report` writes it again later.
"""

from collections.abc import Sequence

from dlexp.display import sizing
from dlexp.display.tables import gain, number, percent, utilization
from dlexp.results.noise import FASTER
from dlexp.results.schema import Result, Tuning, Verdict
from dlexp.results.statistics import Standing, judged, ranking

_UNTRIED = {
    "storage": "Try a cache, larger files, or a faster store.",
    "decode": "It needs more CPUs, or less work for each sample.",
    "transfer": "Send fewer bytes for each sample.",
}
_NAMED = 3


def of_result(result: Result) -> list[str]:
    """Return the verdict of a single run, or of `explain`, `tune` or `size`."""
    if result.status != "ok":
        return [f"The run failed: {result.error}"]
    if result.sizing:
        return sizing.verdict(result.sizing)
    if result.verdict:
        return _of_explain(result.verdict, result)
    if result.tuning:
        return [_of_tune(result.tuning)]
    text = f"It delivered {number(result.summary.samples_per_s)} samples a second."
    if result.summary.utilization is None:
        return [text]
    return [text, f"The step's utilization is {utilization(result)}."]


def _of_explain(verdict: Verdict, result: Result) -> list[str]:
    rate = f"Everything together gives {number(verdict.samples_per_s)} samples a second."
    if verdict.bottleneck == "step":
        busy = percent(result.summary.utilization)
        return [
            rate,
            f"Bottleneck: step. Input is not the problem: the step runs {busy} of the time.",
        ]
    advice = [f"Add {' '.join(idea.overrides)}   {gain(idea)}" for idea in verdict.suggestions]
    nothing = f"No setting that was tried gains 10%. {_UNTRIED[verdict.bottleneck]}"
    return [rate, f"Bottleneck: {verdict.bottleneck}", *(advice or [nothing])]


def _of_tune(tuning: Tuning) -> str:
    if tuning.accelerators is not None:
        least = "" if tuning.accelerators_exact else "at least "
        text = f"This pipeline keeps {least}{tuning.accelerators} accelerator(s) above the floor."
        return f"{text} The limit is {tuning.limit}." if tuning.limit else text
    if tuning.overrides:
        text = f"Add {' '.join(tuning.overrides)}: {tuning.gain}"
        if tuning.confirmed_samples_per_s:
            before, after = map(number, tuning.confirmed_samples_per_s)
            text += f", from {before} to {after} samples/s"
        return f"{text}."
    if tuning.gain:
        tried = " ".join(tuning.rejected) or "the best that was tried"
        return f"Keeping your settings: {tried} gave {tuning.gain}, no sure gain."
    return "Keeping your settings: nothing that was tried is faster."


def of_a_failed_study(last: Result) -> str:
    """Return why the cache study has no verdict, given the job with which it ended."""
    if last.status == "ok":
        return "No verdict: the study did not finish."
    return f"No verdict, since {last.name} failed: {last.error}"


def of_sweep(results: Sequence[Result], absent: Sequence[str] = ()) -> list[str]:
    """Return the verdict of a sweep.

    Args:
        results: The jobs that have a result, whether or not they succeeded.
        absent: The names of the jobs that have not run.
    """
    places, jobs = ranking(results), len(results) + len(absent)
    missing = {
        "failed": [r.name for r in results if r.status != "ok" and r.error_kind != "skipped"],
        "were skipped": [r.name for r in results if r.error_kind == "skipped"],
        "have not run": list(absent),
    }
    sentences = [_lead([place for place in places if place.place], jobs)]
    for what, names in missing.items():
        if names:
            sentences.append(f"{len(names)} of {jobs} job(s) {what}: {_some(names)}.")
    return sentences + _floors([place.result for place in places])


def _lead(ranked: Sequence[Standing], jobs: int) -> str:
    """Name the fastest job, and claim nothing about jobs that have no rank."""
    if not ranked:
        return f"None of the {jobs} job(s) has a figure that can be ranked."
    best, last = ranked[0].result, ranked[-1].result
    rate = best.summary.samples_per_s or 0
    speed = f"{number(rate)} samples a second"
    if len(ranked) == 1:
        return f"{best.name} delivered {speed}. There is no other job to rank it against."
    text = (
        ""
        if len(ranked) == jobs
        else f"Only {len(ranked)} of {jobs} jobs can be ranked. Of those, "
    )
    if (tied := sum(place.place == 1 for place in ranked)) > 1:
        text += f"{best.name} leads with {speed}, but "
        text += f"{tied - 1} other job(s) are not shown to be slower."
    else:
        sure = "is the fastest" if ranked[0].against_next == FASTER else "leads"
        text += f"{best.name} {sure}, with {speed}."
    if ranked[-1].place != 1:
        times = rate / (last.summary.samples_per_s or 1)
        text += f" That is {times:.1f} times {last.name}, the slowest."
    return text


def _floors(results: Sequence[Result]) -> list[str]:
    held = [(r.name, judged(r).meets_floor) for r in results if r.summary.utilization_floor]
    sentences = []
    for outcome, title in ((True, "Meets"), (False, "Under"), (None, "Not shown to meet")):
        if names := [name for name, meets in held if meets is outcome]:
            sentences.append(f"{title} the floor: {_some(names)}.")
    return sentences


def _some(names: Sequence[str]) -> str:
    more = f"; and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return "; ".join(names[:_NAMED]) + more
