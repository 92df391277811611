"""The opening of a report: the verdict, what was measured, and the command that repeats it."""

import shlex
from collections.abc import Sequence

from dlexp.display import script, verdicts
from dlexp.display.tables import number
from dlexp.results.payoff import Report
from dlexp.results.schema import Result
from dlexp.results.statistics import steady

_EVENTS = ("Stall:", "The store slowed", "The run slowed", "Rank ")


def of_one(result: Result) -> list[str]:
    """Return the console's verdict of one result, and its warnings of stalls and slow-downs."""
    verdict = script.verdict(result) if result.loaders else verdicts.of_result(result)
    return [*verdict, *(text for text in result.warnings if text.startswith(_EVENTS))]


def of_several(
    results: Sequence[Result], absent: Sequence[str], payoff: Report | None
) -> list[str]:
    """Return the console's verdict of a sweep or of the cache study."""
    if not results[0].config.get("payoff"):
        return verdicts.of_sweep(results, absent)
    return [payoff.verdict if payoff else verdicts.of_a_failed_study(results[-1])]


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
    """Return the command that repeats the results, from their overrides if none is stored."""
    if results[0].command:
        return results[0].command
    values: dict[str, list[str]] = {}
    for key, _, value in (word.partition("=") for result in results for word in result.overrides):
        values.setdefault(key, []).append(value)
    words = [f"{key}={','.join(dict.fromkeys(own))}" for key, own in values.items()]
    return shlex.join(["python", "-m", "dlexp", *["--multirun"] * (len(results) > 1), *words])
