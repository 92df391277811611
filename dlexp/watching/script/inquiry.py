"""Direct the trials that a paused script runs on its own Dataset, and weigh their answers."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from dlexp.contracts import Explain
from dlexp.display.console import Screen
from dlexp.errors import DlexpError
from dlexp.results import noise
from dlexp.results.schema import Ratio, Suggestion, Verdict
from dlexp.results.script import ScriptLoader
from dlexp.runtime.secrets import redact_foreign
from dlexp.studies.explain import WORTHWHILE
from dlexp.watching.attached import log
from dlexp.watching.script.causes import NEGLIGIBLE, steady_costs
from dlexp.watching.script.confinement import Confined

Change = tuple[tuple[str, Any], ...]
_GATHERING_S = 20
_MOST_WORKERS = 32
COMPILE = "dlexp.compile(dataset)"


def await_pause(script: Confined, folder: Path) -> dict[str, dict[str, Any]]:
    """Return what each paused process says of itself, by its id. Nothing, if the script ends."""
    first_at = None
    while script.poll() is None:
        _raise_failure(folder)
        files = folder.glob("paused-*.json")
        if paused := {file.stem.partition("-")[2]: log.read(file) for file in files}:
            first_at = first_at or time.monotonic()
            ranks = max(len([*folder.glob("*.rank")]), *(p["ranks"] for p in paused.values()))
            if len(paused) >= ranks or time.monotonic() > first_at + _GATHERING_S:
                return paused
        time.sleep(0.05)
    return {}


def _raise_failure(folder: Path) -> None:
    if failure := log.read(folder / log.FAILURE):
        raise DlexpError(f"The paused script could not run its trials: {redact_foreign(failure)}")


class Inquiry:
    def __init__(
        self,
        script: Confined,
        folder: Path,
        paused: dict[str, dict[str, Any]],
        loader: ScriptLoader,
        options: Explain,
        screen: Screen,
    ) -> None:
        self._script, self._folder, self._paused = script, folder, paused
        self._loader, self._options, self._screen = loader, options, screen
        # A rank that waits for another's data does so inside its step, so the shortest is true.
        self._step = min((about["step"] for about in paused.values()), key=sum)
        self._rows = len(paused) * loader.samples / loader.batches
        self._numbers, self._began = itertools.count(), time.monotonic()
        self._rates: dict[Change, list[float]] = {}
        self._usual_s = 0.0
        self.warnings: list[str] = []

    def verdict(self, cpus: int, stall_timeout_s: float) -> Verdict:
        self._limit_s = stall_timeout_s + self._options.trial_s
        self._try(())
        if not self._rates:
            raise DlexpError(self.warnings[0])
        step_ceiling = self._rows / max(sum(self._step), 1e-9)
        fed = self._rate(()) * WORTHWHILE > step_ceiling
        for change in () if fed else self._changes(cpus):
            if len(self._rates) < 3 or self._has_time(4):
                self._try(change)
        together = dict(pair for change, _ in reversed(self._worthwhile()) for pair in change)
        if together and tuple(sorted(together.items())) not in self._rates:
            self._try(tuple(sorted(together.items())))
        for again in range(3):  # the best of several noisy trials flatters itself
            if (found := self._worthwhile()) and (not again or self._has_time(2)):
                self._try(())
                self._try(found[0][0])
        suggestions = [
            Suggestion(
                overrides=_words(change),
                gain=gain.value,
                gain_interval=[gain.low, gain.high] if gain.low and gain.high else None,
                samples_per_s=self._rate(change),
            )
            for change, gain in self._worthwhile()
        ]
        costs, rate = steady_costs(self._loader), self._rate(())
        ceilings: dict[Any, float] = {"step": step_ceiling}
        if fed or not (self._loader.causes or suggestions):
            return Verdict(bottleneck="step", samples_per_s=rate, ceilings=ceilings, suggestions=[])
        blocked = sum(cost.blocked_ms - cost.cpu_ms for cost in costs) > 0
        return Verdict(
            bottleneck="storage" if blocked else "decode",
            samples_per_s=rate,
            ceilings=ceilings,
            suggestions=suggestions,
            setup_s=self._loader.setup_s,
        )

    def _changes(self, cpus: int) -> Iterator[Change]:
        settings, costs = self._loader.settings, steady_costs(self._loader)
        workers = settings["num_workers"]
        cpu, blocked = sum(c.cpu_ms for c in costs), sum(c.blocked_ms for c in costs)
        needed = (
            (cpu + blocked) / 1000 * self._rows / len(self._paused) / max(sum(self._step), 1e-9)
        )
        if (self._loader.wait_share or 0) >= NEGLIGIBLE:
            # So many keep the CPUs busy, or the step, whichever comes first.
            useful = min(cpus * (cpu + blocked) / max(cpu, 1e-9), 1.5 * needed + 1, _MOST_WORKERS)
            counts = sorted({round(useful), min(cpus, round(useful))}, reverse=True)
            if settings["iterable"] and workers < 2:
                self.warnings.append(
                    "More workers were not tried: each would repeat the whole IterableDataset, "
                    "unless it shards itself by get_worker_info()."
                )
            else:
                yield from ((("num_workers", count),) for count in counts if count > workers)
            images = sum(cost.share for cost in costs if cost.kind in ("decode", "transform"))
            if images > 0.3 and not settings["compiled"]:
                yield (("compiled", True),)
        if workers and not settings["persistent_workers"]:
            yield (("persistent_workers", True),)
        if workers and settings["prefetch_factor"] < 8:
            yield (("prefetch_factor", 8),)

    def _has_time(self, trials: int) -> bool:
        return time.monotonic() - self._began + trials * self._usual_s < self._options.budget_s

    def _rate(self, change: Change) -> float:
        return geometric_mean(self._rates[change])

    def _try(self, change: Change) -> None:
        name, number = ", ".join(_words(change)) or "it as it is", next(self._numbers)
        self._screen.say(f"  trying {name}")
        settings = self._loader.settings | dict(change)
        settings["prefetch_factor"] = settings["prefetch_factor"] or 2
        order = {"settings": settings, "step": self._step, "seconds": self._options.trial_s}
        log.write(self._folder / f"order-{number}.json", order)
        files = [self._folder / f"answer-{number}-{process}.json" for process in self._paused]
        began = time.monotonic()
        while not all(file.exists() for file in files):
            _raise_failure(self._folder)
            if self._script.poll() is not None:
                raise DlexpError(f"The script ended during the trial of {name}.")
            if time.monotonic() > began + self._limit_s:
                raise DlexpError(f"The trial of {name} did not end. Raise stall_timeout_s.")
            time.sleep(0.05)
        answers = [log.read(file) for file in files]
        self._usual_s = self._usual_s or time.monotonic() - began
        if errors := [answer["error"] for answer in answers if "error" in answer]:
            self.warnings.append(f"A trial of {name} gave no figure: {redact_foreign(errors[0])}")
            if change:
                self._rates.pop(change, None)
        else:
            slowest = min(answer["batches_per_s"] for answer in answers)
            self._rates.setdefault(change, []).append(slowest * self._rows)

    def _worthwhile(self) -> list[tuple[Change, Ratio]]:
        """Return the changes that gain, the best first. All trials show the noise."""
        observed = [noise.Observed(rates, len(rates) > 1) for rates in self._rates.values()]
        estimates = dict(zip(self._rates, noise.estimates(observed), strict=True))
        gains = [(c, noise.ratio_of(estimates[()], estimate)) for c, estimate in estimates.items()]
        return sorted((g for g in gains if g[1].value >= WORTHWHILE), key=lambda g: -g[1].value)


def _words(change: Change) -> list[str]:
    return [COMPILE if key == "compiled" else f"{key}={value}" for key, value in change]
