"""What the jobs of `experiment=cache_payoff` add up to: payoff.json, and its tables."""

import math
from collections.abc import Sequence
from typing import Literal

from dlexp.display.console import Screen
from dlexp.display.tables import UNKNOWN, number, percent, table
from dlexp.results.schema import Epoch, LocalServer, Record, Result
from dlexp.results.statistics import apart, histogram_percentiles, steady

_BUSY = 0.85
_ALREADY_WARM = 0.5


class Rung(Record):
    readers: int
    samples_per_s: float
    folder: str


class Side(Record):
    """Of the side's fastest job, but for the cache's first epoch: the one that filled it."""

    name: str
    local_server: LocalServer | None
    steps: list[Rung]
    readers: int
    saturated: bool
    first_samples_per_s: float
    steady_samples_per_s: float
    steady_bytes_per_s: float | None
    first_hit_rate: float | None
    steady_hit_rate: float | None
    read_p99_s: float | None
    client_cores: float | None
    cpu_limit: Literal["client", "one_core", "machine", "none"] | None


class Worker(Record):
    name: str
    bytes_per_epoch: float
    read_p99_s: float | None


class Report(Record):
    format: int = 1
    store: Side
    cache: Side
    fill_s: float | None
    break_even_epoch: int | None
    verdict: str
    workers: list[Worker]


def fastest(results: Sequence[Result]) -> Result:
    return max(results, key=lambda result: result.summary.samples_per_s or 0)


def _side(name: str, results: Sequence[Result], first: Epoch) -> Side:
    best = fastest(results)
    summary, min_gain = best.summary, best.config["payoff"]["min_gain"]
    steps = [
        Rung(
            readers=result.config["loader"]["readers"],
            samples_per_s=result.summary.samples_per_s or 0,
            folder=result.folder,
        )
        for result in results
    ]
    rate, cpu = summary.samples_per_s or 0, summary.cpu_s_per_sample
    cores = None if cpu is None else cpu * rate
    before = max((step.samples_per_s for step in steps[:-1]), default=0)
    return Side(
        name=name,
        local_server=best.environment.local_server,
        steps=steps,
        readers=best.config["loader"]["readers"],
        saturated=steps[-1].samples_per_s <= before * (1 + min_gain),
        first_samples_per_s=first.samples_per_s,
        steady_samples_per_s=rate,
        steady_bytes_per_s=summary.bytes_per_s,
        first_hit_rate=first.store_hit_rate,
        steady_hit_rate=summary.store_hit_rate,
        read_p99_s=summary.read_latency_s.p99 if summary.read_latency_s else None,
        client_cores=cores,
        cpu_limit=None if cores is None else _cpu_limit(best, cores),
    )


def _cpu_limit(result: Result, cores: float) -> Literal["client", "one_core", "machine", "none"]:
    cpus, used = result.environment.cpus, steady(result.epochs)
    others = sum(epoch.other_cpu_share or 0 for epoch in used) / len(used)
    if cores / cpus >= _BUSY:
        return "client"
    if cores >= _BUSY:  # the threads of one process share one interpreter lock
        return "one_core"
    return "machine" if cores / cpus + others >= _BUSY else "none"


def _workers(result: Result) -> list[Worker]:
    """By the workers' counters on 2.9, where the client sees only a proxy or a mount."""
    used = steady(result.epochs)
    sizes: dict[str, int] = {}
    for epoch in used:
        served = [(s.name, s.cached_bytes + s.fetched_bytes) for s in epoch.cache_servers]
        for name, size in served or [(s.name, s.bytes_read) for s in epoch.servers if s.name]:
            sizes[name] = sizes.get(name, 0) + size
    workers = []
    for name, size in sorted(sizes.items()):
        seen = (s for e in used for s in e.servers if s.name == name or len(sizes) == 1)
        latency = histogram_percentiles(server.histogram for server in seen)
        p99 = latency.p99 if latency else None
        workers.append(Worker(name=name, bytes_per_epoch=size / len(used), read_p99_s=p99))
    return workers


def break_even(behind_s: float, gain_s: float) -> int:
    """Counting from 1: the epoch by whose end the cache has made up for its first one."""
    return 1 + math.ceil(max(0, behind_s) / gain_s)


def compare(
    store_name: str, direct: Sequence[Result], cache_name: str, cached: Sequence[Result]
) -> Report:
    filling, plain = cached[0].epochs[0], fastest(direct).epochs[0]
    store, cache = _side(store_name, direct, plain), _side(cache_name, cached, filling)
    load_s = cached[0].data.load_s if cached[0].data else None
    was_warm = load_s is None and (filling.store_hit_rate or 0) > _ALREADY_WARM
    ratio = cache.steady_samples_per_s / store.steady_samples_per_s
    epoch = None
    if (plain.samples, plain.bytes_read) != (filling.samples, filling.bytes_read):
        verdict = "No verdict: the two storages do not hold the same files. Check their roots."
    elif any(side.local_server and side.local_server.emulated for side in (store, cache)):
        verdict = "No verdict: an emulator says nothing about the speed of the real thing."
    elif not apart(fastest(direct), fastest(cached)):
        verdict = "The cache does not break even: it cannot be told from the store."
    elif ratio < 1:
        verdict = f"The cache never breaks even: once full, it has {ratio:.2f}x the store's rate."
    elif was_warm:
        verdict = (
            f"The cache has {ratio:.2f}x the store's rate. It held the data already: free that "
            "and run again to time the fill."
        )
    else:
        gain_s = filling.samples * (1 / store.steady_samples_per_s - 1 / cache.steady_samples_per_s)
        epoch = break_even((load_s or 0) + filling.seconds - plain.seconds, gain_s)
        verdict = f"The cache breaks even in epoch {epoch}, and has {ratio:.2f}x the store's rate."
        if load_s is not None or filling.store_hit_rate is None:
            verdict += " That assumes it was empty at the start, which could not be checked."
    return Report(
        store=store,
        cache=cache,
        fill_s=None if was_warm else filling.seconds if load_s is None else load_s,
        break_even_epoch=epoch,
        verdict=verdict,
        workers=_workers(fastest(cached)),
    )


_LIMITS = {
    "client": "yes",
    "one_core": "likely: one process's limit",
    "machine": "no, but this machine's was",
    "none": "no",
    None: UNKNOWN,
}


def _column(side: Side) -> dict[str, str]:
    return {
        "storage": side.name + (f" ({side.local_server.label})" if side.local_server else ""),
        "samples/s by readers": ", ".join(
            f"{step.readers}: {number(step.samples_per_s)}" for step in side.steps
        ),
        "best readers": f"{side.readers}" + ("" if side.saturated else " (not saturated)"),
        "first epoch, samples/s": number(side.first_samples_per_s),
        "steady, samples/s": number(side.steady_samples_per_s),
        "steady, MB/s": number(side.steady_bytes_per_s, 1e-6),
        "first epoch, hits": percent(side.first_hit_rate),
        "steady, hits": percent(side.steady_hit_rate),
        "read p99, ms": number(side.read_p99_s, 1e3),
        "client CPU, cores": number(side.client_cores),
        "client CPU the limit?": _LIMITS[side.cpu_limit],
    }


def show(report: Report, screen: Screen) -> None:
    store, cache = _column(report.store), _column(report.cache)
    rows = [(name, store[name], cache[name]) for name in store]
    screen.say()
    screen.show(
        table(("", "store", "cache"), (), [*rows, ("time to fill, s", "", number(report.fill_s))])
    )
    if report.workers:
        served = [
            (worker.name, number(worker.bytes_per_epoch, 1e-6), number(worker.read_p99_s, 1e3))
            for worker in report.workers
        ]
        screen.show(table(("cache server",), ("MB per epoch", "read p99, ms"), served))
    screen.say(report.verdict, "bold")
