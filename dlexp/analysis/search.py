"""Find fast settings in few trials: keep the better loaders, and climb each of their settings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from dlexp.analysis.remedies import MOST_WORKERS, cpus_of_a_rank, waits
from dlexp.analysis.trials import Trials, rate
from dlexp.config.jobs import Job
from dlexp.results.schema import Result

Choice = tuple[str, ...]
"""Overrides."""
_LIMITS = {"readers": 512, "workers": MOST_WORKERS, "prefetch": 16}
_STEP_GAIN = 1.04
_CONTENDER = 0.75
_FINALISTS = 3


def pinned(job: Job, plain: Job) -> set[str]:
    """The keys that the user typed, or that a config file of theirs moved from the default."""
    keys = {word.lstrip("+").partition("=")[0] for word in job.overrides}
    keys |= {"loader"} if job.options["loader"] != plain.options["loader"] else set()
    fields = type(job.experiment.loader).model_fields
    for name in _LIMITS.keys() & job.asked["loader"].keys():
        keys |= {f"loader.{name}"} if job.asked["loader"][name] != fields[name].default else set()
    return keys | ({"dataset.decoder"} if job.asked["dataset"].get("decoder") != "auto" else set())


@dataclass
class Search:
    trials: Trials
    fixed: set[str]
    memory_bytes: float
    budget_s: float
    reserved_trials: int
    say: Callable[[Choice, Result, bool], None]
    results: dict[Choice, list[Result]] = field(default_factory=dict)

    def fits(self, result: Result) -> bool:
        return (
            result.status == "ok" and (result.summary.peak_memory_bytes or 0) <= self.memory_bytes
        )

    def score(self, choice: Choice) -> float:
        results = self.results.get(choice, [])
        return fmean(map(rate, results)) if results and all(map(self.fits, results)) else 0

    def _try(self, choice: Choice, again: bool = False, anyway: bool = False) -> float:
        needed = (self.reserved_trials + 1) * self.trials.usual_s
        in_time = anyway or self.trials.spent_s + needed < self.budget_s
        if in_time and (again or choice not in self.results) and self.trials.job(choice):
            self.results.setdefault(choice, []).append(result := self.trials.run(choice))
            self.say(choice, result, self.fits(result))
        return self.score(choice)

    def _families(self) -> Iterator[Choice]:
        """The start, and each loader with the fastest decoder that it may use."""
        yield ()
        start = self.results[()][0]
        for name in (
            ("pipeline", "torch") if "loader" not in self.fixed else [start.options["loader"]]
        ):
            words = [f"loader={name}"] * (name != start.options["loader"])
            free = "dataset.decoder" not in self.fixed and "decoder" in start.ran
            yield (*words, *["dataset.decoder=turbo"] * (free and name != "pipeline"))

    def best(self) -> Choice:
        families = [
            family
            for family in self._families()
            if self._try(family, anyway=True) or family in self.results
        ]
        for family in sorted(dict.fromkeys(families), key=self.score, reverse=True):
            result, lead = self.results[family][0], max(map(self.score, self.results))
            # One that is far behind with all CPUs busy cannot catch up.
            hopeful = (
                self.score(family) >= _CONTENDER * lead or waits(result) or not self.fits(result)
            )
            twin = not family and any(other == ("dataset.decoder=turbo",) for other in families)
            if result.status == "ok" and hopeful and not twin:
                self._climb(family, lead)
        ranked = sorted(self.results, key=self.score, reverse=True)[:_FINALISTS]
        close = [choice for choice in ranked if self.score(choice) > 0.85 * self.score(ranked[0])]
        for choice in close if len(close) > 1 else ():
            self._try(choice, again=True)
        top = max(map(self.score, self.results))
        return min((c for c in self.results if self.score(c) >= 0.99 * top), key=len)

    def _climb(self, choice: Choice, lead: float) -> None:
        for name, limit in _LIMITS.items():
            key, here = f"loader.{name}", self.results[choice][0]
            if key in self.fixed or name not in here.config["loader"]:
                continue
            if name == "prefetch" and 0 < self.score(choice) < _CONTENDER * lead:
                return
            start = choice
            for value in self._values(name, here, limit):
                moved = (*start, f"{key}={value}")
                before = self.score(choice)
                if self._try(moved) > before * _STEP_GAIN or (not before and moved in self.results):
                    choice = moved
                    if not before and self.score(moved):
                        break  # it now fits in memory
                else:
                    break

    def _values(self, name: str, here: Result, limit: int) -> Iterator[int]:
        """Upward while CPUs are idle. Downward when they are not, or memory is short."""
        value, cpus = here.config["loader"][name], cpus_of_a_rank(here)
        if self.fits(here) and (waits(here) or name == "prefetch" or value < cpus):
            while value < limit:
                yield (value := min(max(2 * value, cpus), limit))
        elif not self.fits(here) or value > cpus:
            while value > 1:
                yield (value := value // 2 if name != "readers" else max(value // 4, 1))
        elif name == "workers":
            yield min(2 * value, limit)
