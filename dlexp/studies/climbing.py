"""The search of `tune`: keep the faster loaders, and move each of their settings while it gains."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from dlexp.config.command import Job
from dlexp.contracts import Tunable
from dlexp.results.schema import Result
from dlexp.session.summary import cpus_of_a_rank, waits
from dlexp.studies.gains import Change
from dlexp.studies.trials import JobTrials, rate

_STEP_GAIN = 1.04
_CONTENDER = 0.75
_FINALISTS = 3


def pinned(job: Job, plain: Job) -> set[str]:
    """Return the keys that the user typed, or that a config file of theirs has changed.

    `plain` is the job of a command without any overrides.
    """
    keys = {word.lstrip("+").partition("=")[0] for word in job.overrides}
    if job.options["loader"] != plain.options["loader"]:
        keys.add("loader")
    for axis, option in job.experiment.axes.items():
        fields = type(option).model_fields
        for name, value in job.asked[axis].items():
            if name in fields and value != fields[name].default:
                keys.add(f"{axis}.{name}")
    return keys


@dataclass
class Climb:
    """A hill climb over the tunable keys of each promising loader."""

    trials: JobTrials
    loaders: list[str]
    fixed: set[str]
    """The keys that the search must leave alone."""
    memory_bytes: float
    reserved_trials: int
    """The number of trials in the budget that are kept for confirming the winner."""
    say: Callable[[Change, Result, bool], None]
    """A callback that gets each trial's overrides, its result, and the answer of `fits`."""
    results: dict[Change, list[Result]] = field(default_factory=dict)

    def fits(self, result: Result) -> bool:
        """Return whether the trial succeeded within the memory cap."""
        return (
            result.status == "ok" and (result.summary.peak_memory_bytes or 0) <= self.memory_bytes
        )

    def score(self, choice: Change) -> float:
        """Return the mean rate of the overrides, or 0 if any of their trials did not fit."""
        results = self.results.get(choice, [])
        return fmean(map(rate, results)) if results and all(map(self.fits, results)) else 0

    def _try(self, choice: Change, again: bool = False, anyway: bool = False) -> float:
        """Return the score, after a trial if there is time. `anyway` ignores the budget."""
        in_time = anyway or self.trials.has_time(self.reserved_trials + 1)
        if in_time and (again or choice not in self.results) and self.trials.job(choice):
            self.results.setdefault(choice, []).append(result := self.trials.run(choice))
            self.say(choice, result, self.fits(result))
        return self.score(choice)

    def _families(self) -> Iterator[Change]:
        """Yield the starting points: the job as it is, and each loader with its fastest decoder."""
        yield ()
        own = self.results[()][0].options["loader"]
        for name in [own] if "loader" in self.fixed else self.loaders:
            words = [] if name == own else [f"loader={name}"]
            if job := self.trials.job(words):
                dataset, loader = job.experiment.dataset, job.experiment.loader
                words += self._free(dataset.fastest_overrides(loader.prefers))
                yield tuple(words)
                if more := self._free(loader.fastest_overrides(dataset)):
                    yield (*words, *more)

    def _free(self, words: list[str]) -> list[str]:
        return [word for word in words if word.partition("=")[0] not in self.fixed]

    def best(self) -> Change:
        """Run the search. Return the shortest overrides that come within 1% of the top score."""
        families = [
            family
            for family in self._families()
            if self._try(family, anyway=True) or family in self.results
        ]
        for family in sorted(dict.fromkeys(families), key=self.score, reverse=True):
            result, lead = self.results[family][0], max(map(self.score, self.results))
            # A loader that is far behind with all CPUs busy cannot catch up.
            hopeful = (
                self.score(family) >= _CONTENDER * lead or waits(result) or not self.fits(result)
            )
            # The start need not be climbed if its own loader is there with faster decoding.
            twin = not family and any(f and not f[0].startswith("loader=") for f in families)
            if result.status == "ok" and hopeful and not twin:
                self._climb(family, lead)
        ranked = sorted(self.results, key=self.score, reverse=True)[:_FINALISTS]
        close = [choice for choice in ranked if self.score(choice) > 0.85 * self.score(ranked[0])]
        for choice in close if len(close) > 1 else ():
            self._try(choice, again=True)
        top = max(map(self.score, self.results))
        return min((c for c in self.results if self.score(c) >= 0.99 * top), key=len)

    def _climb(self, choice: Change, lead: float) -> None:
        """Move each tunable key in turn, for as long as each move gains."""
        job = self.trials.job(choice)
        assert job is not None
        tunable = [
            (axis, name, how)
            for axis, option in job.experiment.axes.items()
            for name, how in option.tunable_keys.items()
        ]
        for axis, name, how in tunable:
            key, here = f"{axis}.{name}", self.results[choice][0]
            if key in self.fixed:
                continue
            if how.kind == "buffer" and 0 < self.score(choice) < _CONTENDER * lead:
                continue  # no buffer makes up for that much
            start = choice
            for value in self._values(how, here.config[axis][name], here):
                moved = (*start, f"{key}={value}")
                before = self.score(choice)
                if self._try(moved) > before * _STEP_GAIN or (not before and moved in self.results):
                    choice = moved
                    if not before and self.score(moved):
                        break  # it now fits in memory
                else:
                    break

    def _values(self, how: Tunable, value: int, here: Result) -> Iterator[int]:
        """Yield values to try: upward while CPUs idle, downward if not or if memory is short."""
        cpus = cpus_of_a_rank(here)
        if self.fits(here) and (waits(here) or how.kind == "buffer" or value < cpus):
            while value < how.most:
                value = min(max(2 * value, cpus), how.most)
                yield value
        elif not self.fits(here) or value > cpus:
            while value > 1:
                value = max(value // (4 if how.kind == "io" else 2), 1)
                yield value
        elif how.kind == "cpu":
            yield min(2 * value, how.most)
