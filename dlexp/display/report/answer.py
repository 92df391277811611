"""The sentence or two with which a report opens, and what it says was measured."""

import shlex
from collections.abc import Sequence

from dlexp.display import script, sizing
from dlexp.display.tables import gain, number, percent
from dlexp.results.noise import FASTER
from dlexp.results.schema import Result
from dlexp.results.statistics import Standing, steady

_EVENTS = ("Stall:", "The store slowed", "The run slowed", "Rank ")


def answer(results: Sequence[Result], places: Sequence[Standing]) -> str:
    if len(results) > 1:
        return _of_a_sweep(places, len(results))
    (result,) = results
    parts = [] if result.status == "ok" else [f"The run failed: {result.error}"]
    if main := next((loader for loader in result.loaders if loader.main), None):
        parts.append(f"The loop waited for data {percent(main.wait_share)} of the time.")
        parts.append(script.answer(main))
    if result.sizing:
        parts.append(sizing.answer(result.sizing))
    elif result.verdict:
        parts += _of_a_verdict(result)
    elif result.tuning:
        parts.append(_of_a_tuning(result))
    elif result.status == "ok" and not main:
        parts.append(_of_a_run(result))
    return " ".join([*parts, *(text for text in result.warnings if text.startswith(_EVENTS))])


def _of_a_run(result: Result) -> str:
    text = f"It delivered {number(result.summary.samples_per_s)} samples a second"
    if (busy := result.summary.utilization) is None:
        return f"{text}."
    return f"{text}, and kept the step busy {percent(busy)} of the time."


def _of_a_verdict(result: Result) -> list[str]:
    assert result.verdict is not None
    rate, stage = number(result.verdict.samples_per_s), result.verdict.bottleneck
    if stage == "step":
        return [
            f"At {rate} samples a second the step is the limit: faster input would gain nothing."
        ]
    parts = [f"The bottleneck is {stage}, at {rate} samples a second."]
    for idea in result.verdict.suggestions[:1]:
        parts.append(f"{' '.join(idea.overrides)} gives {gain(idea)}.")
    return parts


def _of_a_tuning(result: Result) -> str:
    tuning = result.tuning
    assert tuning is not None
    if tuning.accelerators is not None:
        least = "" if tuning.accelerators_exact else "at least "
        cause = f" The limit is {tuning.limit}." if tuning.limit else ""
        return f"This pipeline keeps {least}{tuning.accelerators} accelerator(s) busy.{cause}"
    if not tuning.overrides:
        return "No setting that was tried is surely faster."
    return f"{' '.join(tuning.overrides)} is {tuning.gain} as fast."


def _of_a_sweep(places: Sequence[Standing], jobs: int) -> str:
    if not (ranked := [place for place in places if place.place]):
        return f"None of the {jobs} jobs has a figure that can be ranked."
    best, last = ranked[0].result, ranked[-1].result
    rate = best.summary.samples_per_s or 0
    if len(tied := [place for place in ranked if place.place == 1]) > 1:
        text = f"{best.name} leads with {number(rate)} samples a second, but "
        text += f"{len(tied) - 1} other job(s) are not shown to be slower."
    else:
        sure = "is the fastest" if ranked[0].against_next == FASTER else "leads"
        text = f"{best.name} {sure}, with {number(rate)} samples a second."
    if ranked[-1].place != 1:
        times = rate / (last.summary.samples_per_s or 1)
        text += f" That is {times:.1f} times {last.name}, the slowest."
    return text


def facts(results: Sequence[Result]) -> dict[str, str]:
    """Return what was measured, and on what. Where jobs differ, all their values are listed."""
    each = [_facts(result) for result in results]
    titles = dict.fromkeys(title for own in each for title in own)
    return {t: "; ".join(dict.fromkeys(own[t] for own in each if t in own)) for t in titles}


def _facts(result: Result) -> dict[str, str]:
    machine, found = result.environment, dict(result.options)
    if data := result.data:
        place = "synthetic" if data.synthetic else data.location
        count = f", {data.samples:,} samples" if data.samples else ""
        found["dataset"] = f"{found.get('dataset', '')}: {place}{count}"
    if server := machine.local_server:
        found["storage"] = f"{found.get('storage', '')}, {server.label} on the same machine"
    if step_s := result.summary.stage_s_per_sample.get("step"):
        found["step"] = f"{found.get('step', 'yours')}, {number(step_s, 1e3)} ms a sample"
    if recipe := (result.config.get("dataset") or {}).get("recipe"):
        found["recipe"] = "your transform" if result.config["dataset"].get("transform") else recipe
    if batch := (result.config.get("loader") or {}).get("batch_size"):
        found["batch size"] = str(batch)
    if result.epochs:
        found["page cache"] = steady(result.epochs)[-1].cache
        found["ranks"] = str(len(result.epochs[0].ranks))
    memory = f"{machine.memory_bytes / 1e9:.0f} GB"
    found["machine"] = f"{machine.cpus} CPU(s) of {machine.cpu_model or machine.platform}, {memory}"
    return found | {"date": result.started[:10]}


def command(results: Sequence[Result]) -> str:
    """Return what repeats it. Results that lack that have their overrides."""
    if results[0].command:
        return results[0].command
    values: dict[str, list[str]] = {}
    for key, _, value in (word.partition("=") for result in results for word in result.overrides):
        values.setdefault(key, []).append(value)
    words = [f"{key}={','.join(dict.fromkeys(own))}" for key, own in values.items()]
    return shlex.join(["python", "-m", "dlexp", *["--multirun"] * (len(results) > 1), *words])
