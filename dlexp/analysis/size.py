"""How much hardware keeps some accelerators busy? Trials give the cost of a sample."""

import math
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from dlexp.analysis.remedies import remedies
from dlexp.analysis.trials import Trials, check_loaders, only_job, rate, succeeded
from dlexp.config.jobs import Command, Job
from dlexp.contracts import Size
from dlexp.display import sizing as wording
from dlexp.display.console import Screen
from dlexp.errors import UsageError
from dlexp.host import auto_workers
from dlexp.results.intervals import interval
from dlexp.results.schema import Epoch, Result
from dlexp.results.sizing import Hardware, Needs, Range, Sizing
from dlexp.results.statistics import steady
from dlexp.session.leader import open_session
from dlexp.session.summary import cpus_of_a_rank, measured

_REPEATS = 3
_LEAST_DOUBT = 1.05
_SATURATED = 0.8
_WORTHWHILE = 1.1


def size(command: Command, screen: Screen) -> list[Result]:
    job = only_job(command, "size")
    options = job.experiment.size or Size()
    if job.options["step"] == "none":
        raise UsageError(
            "size needs to know how fast an accelerator is. Give your step's time, as in "
            "step=sleep step.ms=120, or a preset such as step=resnet50_h100."
        )
    check_loaders(command, "size.loaders", options.loaders)
    with open_session(command, screen, brief=True) as session:
        screen.say(f"Sizing {job.name}", "bold")
        trials = Trials(session, command, options.trial_s)
        trials.pilot()
        result = _Study(trials, job, options, screen).result()
        result.name = f"size {job.name}"
        session.publish(job, result)
        wording.show(result, screen)
    return [result]


def _range(values: Sequence[float | None]) -> Range | None:
    """Return the trials' mean and its 95% interval. A few that agree prove no more than 5%."""
    if not (known := [value for value in values if value]) or len(known) < len(values):
        return None
    value = geometric_mean(known)
    low, high = interval(value, known) or (value, value)
    return Range(
        low=min(low, value / _LEAST_DOUBT), value=value, high=max(high, value * _LEAST_DOUBT)
    )


def _per_sample(result: Result, amount: Callable[..., float | None]) -> float | None:
    used = steady(result.epochs)
    return sum(amount(epoch) or 0 for epoch in used) / sum(epoch.samples for epoch in used)


def _ranks(result: Result) -> int:
    return len(result.epochs[0].ranks)


def _busy_cores(result: Result) -> float:
    """Of one rank."""
    return (result.summary.cpu_s_per_sample or 0) * rate(result) / _ranks(result)


class _Study:
    def __init__(self, trials: Trials, job: Job, options: Size, screen: Screen) -> None:
        self._trials, self._job, self._options, self._screen = trials, job, options, screen
        self._per_node = min(options.per_node, options.accelerators)
        self._whole = self._run([], "whole", "everything together")
        step = self._run([], "step", "the step alone")
        self._demand = rate(step) / _ranks(step)
        self._step_cpu_s = step.summary.cpu_s_per_sample or 0
        self._cores = options.cores or self._whole.topology[0].cpus

    def _run(self, words: Sequence[str], stage: str = "load", title: str = "") -> Result:
        self._screen.say(f"  timing {title or ' '.join(words) or 'the loader alone'}")
        return succeeded(self._trials.run(words, stage))

    def result(self) -> Result:
        whole, own = self._whole, [self._run([]) for _ in range(_REPEATS)]
        best_words, best = self._search(own)
        self._store_rate = None
        if whole.summary.bytes_per_s:
            self._store_rate = rate(self._run(best_words, "read", "reading alone"))
        whole.sizing = Sizing(
            **dict(self._hardware([], own)),
            accelerators=self._options.accelerators,
            accelerators_per_node=self._per_node,
            cores_per_node=self._cores,
            best=self._hardware(best_words, best) if best_words else None,
        )
        if self._store_rate:
            whole.notes.append(
                "The storage's figure is what this machine alone could read: a lower bound."
            )
        return whole

    def _score(self, results: Sequence[Result]) -> float:
        """Return the rate for each core, less if one rank cannot keep its accelerator busy."""
        cpu_s = geometric_mean(r.summary.cpu_s_per_sample or 1 / rate(r) for r in results)
        return min(self._rank_ceiling(results) / self._demand, 1) ** 2 / cpu_s

    def _search(self, own: list[Result]) -> tuple[list[str], list[Result]]:
        trials, seen = self._trials, measured(self._job, own[0])
        found: list[tuple[list[str], list[Result]]] = []
        waits = _busy_cores(own[0]) < _SATURATED * min(
            seen.cpus, max(seen.experiment.loader.workers, 1)
        )
        for words in remedies(
            "storage" if waits else "decode", seen, trials, self._options.loaders
        ):
            has_time = trials.spent_s + 5 * trials.usual_s < self._options.budget_s
            if not trials.refusal(words) and (has_time or not found):
                self._screen.say(f"  trying {' '.join(words)}")
                if (result := trials.run(words, "load")).status == "ok":
                    found.append((words, [result]))
                else:
                    self._whole.warnings.append(
                        f"A trial of {' '.join(words)} failed: {result.error}"
                    )
        if found:
            words, _ = max(found, key=lambda pair: self._score(pair[1]))
            again = [self._run(words) for _ in range(_REPEATS)]  # the first was picked for its luck
            if self._score(again) > _WORTHWHILE * self._score(own):
                return words, again
        return [], own

    def _rank_ceiling(self, results: Sequence[Result]) -> float:
        """Return the most that one rank could load with these settings, if it had all it needs."""
        first, each = results[0], geometric_mean(rate(r) / _ranks(r) for r in results)
        workers, busy = max(first.config["loader"]["workers"], 1), _busy_cores(first)
        typed = any(word.startswith("loader.workers=") for word in first.overrides)
        is_auto = self._job.asked["loader"].get("workers") == "auto" and not typed
        if busy >= _SATURATED * min(cpus_of_a_rank(first), workers):  # more cores would help
            return math.inf if is_auto else each * max(workers / busy, 1)
        if self._in_flight(first) * each > workers:  # it has readers beside its workers
            return each
        # Each worker waits for one read at a time, and then for a core. That second wait
        # shrinks in proportion as more cores serve the queue.
        summary, saved = first.summary, 1 - min(first.topology[0].cpus / self._cores, 1)
        queued_s = sum(
            max((summary.stage_s_per_sample.get(stage) or 0) - (cpu_s or 0), 0)
            for stage, cpu_s in summary.stage_cpu_s_per_sample.items()
            if stage in ("decode", "collate")
        )
        sample_s = workers / each - saved * min(queued_s, workers / each / 2)
        return (auto_workers(self._per_node, self._cores) if is_auto else workers) / sample_s

    @staticmethod
    def _in_flight(result: Result) -> float:
        """Return the seconds that a sample's reads take together."""

        def seconds(epoch: Epoch) -> float:
            return sum(
                float(at) * n for server in epoch.servers for at, n in server.histogram.items()
            )

        return _per_sample(result, seconds) or 0

    def _needs(self, results: Sequence[Result], accelerators: int) -> Needs:
        demand, fastest = accelerators * self._demand, max(map(rate, results))

        def scaled(costs: Sequence[float | None]) -> Range | None:
            found = _range(costs)
            return found.times(demand, demand > fastest) if found else None

        cpu = [r.summary.cpu_s_per_sample for r in results]
        memory = _range([(r.trials[0].peak_memory_bytes or 0) / _ranks(r) for r in results])
        # Part of a rank's memory is its workers', so more of them take at most their share more.
        more = max(self._demand * _ranks(results[0]) / fastest, 1)
        if memory:
            memory = memory.model_copy(update={"high": memory.high * more})
        return Needs(
            samples_per_s=Range(low=demand, value=demand, high=demand),
            cores=scaled([seconds and seconds + self._step_cpu_s for seconds in cpu]),
            memory_bytes=memory.times(accelerators, demand > fastest) if memory else None,
            bytes_per_s=scaled([_per_sample(r, lambda e: e.bytes_read) for r in results]),
            requests_per_s=scaled(
                [
                    _per_sample(r, lambda e: e.requests or sum(s.reads for s in e.servers))
                    for r in results
                ]
            ),
            reads_in_flight=scaled([self._in_flight(r) for r in results]),
        )

    def _hardware(self, words: list[str], results: Sequence[Result]) -> Hardware:
        one, ceiling = self._needs(results, 1), self._rank_ceiling(results)
        feeds = {}
        if one.cores:
            feeds["cores"] = self._cores / one.cores.value
        if one.memory_bytes:
            feeds["memory"] = self._whole.environment.memory_bytes / one.memory_bytes.value
        if self._store_rate:
            feeds["storage"] = max(self._store_rate, *map(rate, results)) / self._demand
        if ceiling < self._demand:  # no rank keeps up, however few there are
            feeds["loader settings"] = ceiling / self._demand
        each = min(
            self._demand, ceiling, self._demand * feeds.get("cores", math.inf) / self._per_node
        )
        limits = dict(feeds)
        if feeds.get("storage", 0) * self._demand >= _SATURATED * ceiling:
            limits.pop("storage", None)  # that trial was held back by the settings, not the store
        return Hardware(
            **dict(self._needs(results, self._options.accelerators)),
            overrides=words,
            per_accelerator=one,
            per_node=self._needs(results, self._per_node),
            feeds=feeds,
            limit=min(limits, key=limits.__getitem__, default="unknown"),
            node_samples_per_s=each * self._per_node,
        )
