"""Search for faster settings, confirm the gain on fresh runs, and write them down."""

import shlex
from statistics import fmean

from dlexp.analysis.search import Choice, Search, pinned
from dlexp.analysis.trials import Trials, check_loaders, only_job, rate, succeeded
from dlexp.config import tuned
from dlexp.config.jobs import Command, Job, expand
from dlexp.contracts import Tune
from dlexp.display.console import Screen
from dlexp.display.tables import number, utilization
from dlexp.errors import DlexpError, UsageError
from dlexp.host import usable_memory
from dlexp.results.intervals import ratio
from dlexp.results.schema import Result, Tuning
from dlexp.session.leader import open_session
from dlexp.session.summary import cpus_of_a_rank, waits

_CONFIRMATIONS = 3
_FLOOR = 0.9
"""The utilization that counts as busy, for a step that names none."""


def tune(command: Command, screen: Screen) -> list[Result]:
    job = only_job(command, "tune")
    options = job.experiment.tune or Tune()
    if options.accelerators and job.options["step"] == "none":
        raise UsageError(
            "tune.accelerators needs a step, such as step=sleep step.ms=120 or step=resnet50_h100."
        )
    check_loaders(command, "tune.loaders", options.loaders)
    with open_session(command, screen, brief=True) as session:
        screen.say(f"Tuning {job.name}, for up to {options.budget_s:g} s", "bold")
        trials = Trials(session, command, options.trial_s)
        trials.pilot()
        result = (_accelerators if options.accelerators else _settings)(
            trials, job, options, screen
        )
        result.name = f"tune {job.name}"
        session.publish(job, result)
        screen.remarks([result])
        screen.where_saved(result)
    return [result]


def _settings(trials: Trials, job: Job, options: Tune, screen: Screen) -> Result:
    def say(choice: Choice, result: Result, fits: bool) -> None:
        figures = (
            f"{number(rate(result))} samples/s, {number(result.summary.peak_memory_bytes, 1e-6)} MB"
        )
        outcome = result.error or figures + ("" if fits else ", over the memory cap")
        screen.say(f"  {' '.join(choice) or 'as given'}: {outcome}")

    cap = (options.memory_gb or 0) * 1e9 or 0.8 * usable_memory().available
    fixed = pinned(job, expand([]).jobs[0])
    search = Search(trials, options.loaders, fixed, cap, options.budget_s, 2 * _CONFIRMATIONS, say)
    winner, start = search.best(), succeeded(search.results[()][0])
    if not search.score(winner):
        raise DlexpError(
            f"Nothing that was tried fits in {cap / 1e9:.3g} GB. Raise tune.memory_gb."
        )
    tuning = Tuning(
        overrides=[], tried={" ".join(c): search.score(c) or None for c in search.results}
    )
    result = start
    if winner:
        screen.say("  confirming on fresh runs")
        turns = [[succeeded(trials.run(c)) for c in ((), winner)] for _ in range(_CONFIRMATIONS)]
        before, after = ([rate(turn[side]) for turn in turns] for side in (0, 1))
        gain = tuning.gain = ratio(before, after)
        if (gain.low or 0) > 1 or not search.fits(start):
            tuning.overrides, result = list(winner), turns[-1][1]
            rates = f"{number(fmean(before))} to {number(fmean(after))} samples/s"
            screen.say(f"Add {' '.join(winner)}: {gain}, from {rates}.", "bold")
        else:
            screen.say(
                f"Keeping your settings: {' '.join(winner)} gave {gain}, no sure gain.", "bold"
            )
    else:
        screen.say("Keeping your settings: nothing that was tried is faster.", "bold")
    result.tuning, command = tuning, trials.command
    left_out = tuned.write(command, tuning.overrides)
    words = ["--config-dir", str(command.folder), "--config-name", tuned.NAME]
    screen.say(f"Run it with: {shlex.join(['python', '-m', 'dlexp', *words])}")
    screen.say(f'Train with: dlexp.batches(config_dir={words[1]!r}, config_name="{tuned.NAME}")')
    if left_out:
        screen.say(f"The file holds no secrets, so give {', '.join(left_out)} again.")
    return result


def _accelerators(trials: Trials, job: Job, options: Tune, screen: Screen) -> Result:
    """Double the ranks until they starve, and then bisect."""
    results: dict[int, Result] = {}
    seconds = max(options.trial_s, 10 * (job.experiment.step.known_seconds() or 0))
    fed, starved = 0, options.max_accelerators + 1
    while fed + 1 < starved and (not results or trials.spent_s + trials.usual_s < options.budget_s):
        count = (fed + starved) // 2 if starved in results else min(2 * fed or 1, starved - 1)
        result = results[count] = succeeded(trials.run([f"ranks={count}"], seconds=seconds))
        summary = result.summary
        if summary.utilization is None:
            raise UsageError(
                f"There is too little data for two batches on each of {count} rank(s)."
            )
        summary.utilization_floor = summary.utilization_floor or _FLOOR
        summary.meets_floor = summary.utilization >= summary.utilization_floor
        screen.say(f"  ranks={count}: {utilization(result)}")
        fed, starved = (count, starved) if result.summary.meets_floor else (fed, count)
    result, exact = results[fed or 1], fed + 1 in results
    result.tuning = Tuning(
        overrides=[f"ranks={fed}"] if fed else [],
        tried={f"ranks={count}": rate(found) for count, found in results.items()},
        accelerators=fed * len(result.topology),
        accelerators_exact=exact,
        limit=_limit(results.get(fed + 1), fed >= options.max_accelerators),
    )
    least = "" if exact else "at least "
    screen.say(
        f"This pipeline keeps {least}{result.tuning.accelerators} accelerator(s) above the floor. "
        f"The limit is {result.tuning.limit}.",
        "bold",
    )
    return result


def _limit(starved: Result | None, at_most: bool) -> str:
    """Name what held back the fewest ranks that starved, or else what ended the search."""
    if starved is None:
        return "tune.max_accelerators" if at_most else "tune.budget_s"
    if starved.summary.cpu_s_per_sample is None:
        return "unknown, since the workers' CPU time is"
    if waits(starved):
        return "the storage, or too few reads at once"
    if max(starved.config["loader"]["workers"], 1) < cpus_of_a_rank(starved):
        return "loader.workers"
    return "the CPUs"
