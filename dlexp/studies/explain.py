"""Which stage holds a run back, and what lifts it? Each answer comes from a trial."""

import math
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from statistics import fmean, geometric_mean

from dlexp.config.command import Command, Job
from dlexp.contracts import Bottleneck, Explain
from dlexp.display import explain as wording
from dlexp.display.console import Screen
from dlexp.results import noise
from dlexp.results.schema import OwnCode, Ratio, Result, Suggestion, Verdict
from dlexp.results.statistics import foreign_share, own_code, steady
from dlexp.session.leader import open_session
from dlexp.session.summary import busy_share, measured
from dlexp.studies.remedies import remedies
from dlexp.studies.trials import Trials, check_loaders, only_job, rate, succeeded

WORTHWHILE = 1.1
_CREDIBLE = 0.8
_FED, _NEARLY_FED = 0.95, 0.85


def explain(command: Command, screen: Screen) -> list[Result]:
    job = only_job(command, "explain")
    options = job.experiment.explain or Explain()
    with open_session(command, screen, brief=True) as session:
        screen.say(f"Explaining {job.name}", "bold")
        check_loaders(command, "explain.loaders", options.loaders)
        trials = Trials(session, command, options.trial_s)
        result = _Inquiry(trials, job, screen, options).result()
        session.publish(job, result)
        wording.show(result, screen)
    return [result]


class _Inquiry:
    def __init__(self, trials: Trials, job: Job, screen: Screen, options: Explain) -> None:
        self._trials, self._job, self._screen, self._options = trials, job, screen, options
        self._tried: dict[tuple[str, ...], list[Result]] = {}
        """The trials that succeeded, by their overrides."""
        self._failed: dict[tuple[str, ...], str | None] = {}
        self._refused: dict[str, str] = {}
        trials.pilot()
        self._whole = succeeded(self._try([]))

    def _try(self, words: list[str]) -> Result:
        self._screen.say(f"  trying {' '.join(words) or 'it as it is'}")
        result = self._trials.run(words)
        if result.status == "ok":
            self._tried.setdefault(tuple(words), []).append(result)
        else:
            self._failed[tuple(words)] = result.error
        return result

    def _rate(self, words: tuple[str, ...]) -> float:
        return geometric_mean(map(rate, self._tried[words]))

    def _alone(self, stage: str, share: float = 1) -> Result:
        self._screen.say(f"  timing the stage '{stage}' alone")
        trial = partial(self._trials.run, (), stage, share * self._trials.seconds)
        result = succeeded(trial())
        # A stage alone cannot be slower than the whole, so something disturbed that trial.
        if rate(result) < _CREDIBLE * rate(self._whole):
            result = max(result, succeeded(trial()), key=rate)
        return result

    def _has_time(self, trials: int) -> bool:
        return self._trials.spent_s + trials * self._trials.usual_s < self._options.budget_s

    def result(self) -> Result:
        whole = self._whole
        own = own_code(whole.summary) and self._own_code()
        ceilings = self._input_ceilings(own)
        if whole.summary.stage_s_per_sample.get("transfer") != 0:
            ceilings["transfer"] = rate(self._alone("transfer", 0.5))
        if whole.summary.stage_s_per_sample.get("step") is not None:
            ceilings["step"] = rate(self._alone("step", 0.5))
        bottleneck = _bottleneck(ceilings, self._sustained_utilization(ceilings))
        suggestions = self._suggestions(bottleneck)
        if own:
            self._scale(own)
        setups = [epoch.setup_s for epoch in steady(whole.epochs) if epoch.setup_s is not None]
        whole.verdict = Verdict(
            bottleneck=bottleneck,
            samples_per_s=self._rate(()),
            ceilings=ceilings,
            suggestions=suggestions,
            own_code=own,
            setup_s=fmean(setups) if setups else None,
        )
        whole.name = f"explain {self._job.name}"
        whole.warnings += self._cautions()
        return whole

    def _sustained_utilization(self, ceilings: dict[Bottleneck, float]) -> float:
        """Return the share of the time for which the input is shown to keep the step busy.

        Read-ahead can cover most of a short trial. If it may have, the loader is timed alone.
        """
        summary = self._whole.summary
        seen, low = summary.utilization or 0, summary.utilization_low or 0
        if "step" not in ceilings or _bottleneck(ceilings, seen) == _bottleneck(ceilings, low):
            return low
        loaded = min(rate(self._alone("load")), ceilings.get("transfer", math.inf))
        sustained = min(seen, max(low, loaded / ceilings["step"]))
        if _bottleneck(ceilings, sustained) != "step":
            self._whole.warnings.append(
                f"The step was busy {seen:.0%} of the time after a trial's first batch, but "
                f"read-ahead covered that: the loader alone gives {sustained:.0%} of what the step "
                "takes. If your epochs are far longer than a trial, raise explain.trial_s."
            )
        return sustained

    def _input_ceilings(self, own: OwnCode | None) -> dict[Bottleneck, float]:
        experiment = self._job.experiment
        if experiment.form == "tasks" and not experiment.dataset.is_graph:
            return {"storage": rate(self._alone("read")), "decode": rate(self._alone("decode"))}
        # Reading cannot be taken apart from decoding here, so idle CPUs tell which one it is.
        load = self._alone("load") if self._has_later_stages() else self._whole
        if own:
            waiting = own.blocked_s_per_sample > own.cpu_s_per_sample
        else:
            waiting = not experiment.dataset.is_graph and (busy_share(load) or 1) < 0.5
        return {"storage" if waiting else "decode": rate(load)}

    def _has_later_stages(self) -> bool:
        stages = self._whole.summary.stage_s_per_sample
        return stages.get("transfer") != 0 or stages.get("step") is not None

    def _own_code(self) -> OwnCode | None:
        """With one worker, which then does not wait for another's hold on the GIL."""
        self._screen.say("  timing your code with one worker")
        loader = self._job.experiment.loader
        words = [*loader.one_worker(), f"loader.batch_size={min(loader.batch_size, 8)}"]
        own = own_code(succeeded(self._trials.run(words, "load", self._trials.seconds / 2)).summary)
        if own and find_spec("pyinstrument"):
            profiled = self._trials.run([*words, "profile=true"], "load", self._trials.seconds / 2)
            own.costliest = profiled.costliest
        return own

    def _gains(self) -> dict[tuple[str, ...], Ratio]:
        """Over the start, of the overrides that never failed. All trials show the noise."""
        observed = [
            noise.Observed([*map(rate, results)], len(results) > 1, foreign_share(results[0]))
            for results in self._tried.values()
        ]
        estimates = dict(zip(self._tried, noise.estimates(observed), strict=True))
        return {
            words: noise.ratio_of(estimates[()], estimate)
            for words, estimate in estimates.items()
            if words and words not in self._failed
        }

    def _worthwhile(self) -> list[tuple[tuple[str, ...], Ratio]]:
        """The best first."""
        gains = [(words, gain) for words, gain in self._gains().items() if gain.value >= WORTHWHILE]
        return sorted(gains, key=lambda pair: -pair[1].value)

    def _suggestions(self, bottleneck: Bottleneck) -> list[Suggestion]:
        seen = measured(self._job, self._whole)
        for words in remedies(bottleneck, seen, self._trials, self._options.loaders):
            if refusal := self._trials.refusal(words):
                self._refused[" ".join(words)] = refusal
            elif len(self._tried) == 1 or self._has_time(3):
                self._try(words)
        # The best of several noisy trials flatters itself, so it is measured again. That also
        # shows the noise, without which no gain has an interval: the budget cannot cut it.
        for again in range(2):
            if (found := self._worthwhile()) and (not again or self._has_time(2)):
                self._try([])
                self._try(list(found[0][0]))
        return [
            Suggestion(
                overrides=list(words),
                gain=gain.value,
                gain_interval=[gain.low, gain.high] if gain.low and gain.high else None,
                samples_per_s=self._rate(words),
            )
            for words, gain in self._worthwhile()
        ]

    def _scale(self, own: OwnCode) -> None:
        workers = self._whole.config["loader"]["workers"]
        other = ["loader.workers=1" if workers > 1 else "loader.workers=2"]
        if tuple(other) not in self._tried and self._trials.job(other):
            self._try(other)
        for words in self._tried:
            if all(word.startswith("loader.workers=") for word in words):
                count = words[0].partition("=")[2] if words else str(workers)
                own.scaling[count] = self._rate(words)

    def _cautions(self) -> Iterator[str]:
        whole, trials, experiment = self._whole, self._trials, self._job.experiment
        for words, error in self._failed.items():
            yield f"A trial of {' '.join(words) or 'it as it is'} failed, and is left out: {error}"
        for remedy, refusal in self._refused.items():
            yield f"{remedy} might help, and was not tried: {refusal}"
        if (setup_s := whole.verdict and whole.verdict.setup_s) and setup_s > wording.NOTABLE_S:
            yield "The summary is of a short trial with its set-up. The verdict's rates are steady."
        samples, ranks = (whole.data and whole.data.samples) or 0, len(whole.epochs[0].ranks)
        size = samples * (whole.summary.bytes_per_s or 0) / (whole.summary.samples_per_s or 1)
        local = whole.epochs[0].cache != "unknown"
        if local and experiment.cache == "keep" and size < whole.environment.memory_bytes:
            fits = f"The data ({size / 1e6:,.0f} MB) fits in the page cache"
            delay = " beyond storage.delay_ms" if experiment.storage.delay_ms else ""
            if trials.evicting:
                yield f"{fits}. These trials found it cold and kept it so; later epochs will not."
            else:
                yield f"{fits}, so this run says nothing about the storage{delay}. Add cache=cold."
        elif size and not local and trials.read_rows * ranks > samples:
            yield "The trials had to read the same files, so a store's cache may have helped them."


def _bottleneck(ceilings: dict[Bottleneck, float], utilization: float) -> Bottleneck:
    """Return the stage with the lowest ceiling, but not a step that has to wait for data."""
    lowest = min(ceilings, key=ceilings.__getitem__)
    if "step" in ceilings and utilization >= (_NEARLY_FED if lowest == "step" else _FED):
        return "step"
    return min((stage for stage in ceilings if stage != "step"), key=ceilings.__getitem__)
