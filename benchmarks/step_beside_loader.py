"""How much longer does a training step take beside the loader than alone?

The step is 12,000 small torch calls. Like a GPU step's kernel launches, each call lets go of the
GIL and must get it back. The target is at most 3% longer, with the loader's default settings.

The trainer's thread has one core to itself, and the loader has the others. Otherwise the figure
would show a shortage of cores, which no loader can help. Rounds alternate between steps beside a
loader that is at work and steps alone, with the loader open and its queue full. Only the step is
timed, and not the wait for its batch. The last case runs the user's Python on threads on purpose,
to show that the method sees a slow-down.

It needs Linux and two idle cores, and takes about 100 s. Arguments are further overrides.
"""

import os
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil
import recipes
import torch

import dlexp

CALLS = 12_000
SECONDS_PER_CASE = 14
STEPS_PER_ROUND = 4
TARGET = 0.03
DATA = ["dataset.synthetic.count=2000", "sampler=shuffle"]
CASES = {
    "pipeline, dlexp's recipe": (["loader=pipeline", "dataset.recipe=train"], None),
    "pipeline, all steps compiled": (["loader=pipeline"], recipes.reference),
    "pipeline, a step of the user's own": (["loader=pipeline"], recipes.with_python_steps),
    "torch, a step of the user's own": (["loader=torch"], recipes.with_python_steps),
    "control: the same on threads": (
        ["loader=pipeline", "loader.processes=0"],
        recipes.with_python_steps,
    ),
}
TRAINERS_CPU, *LOADERS_CPUS = sorted(os.sched_getaffinity(0))


def step() -> float:
    """Run one step on the trainer's own core, and return its seconds."""
    values = torch.zeros(8)
    os.sched_setaffinity(0, [TRAINERS_CPU])
    began = time.perf_counter()
    for _ in range(CALLS):
        values = values.mul(0.5)
    seconds = time.perf_counter() - began
    os.sched_setaffinity(0, LOADERS_CPUS)  # the loader's new threads and workers inherit this
    return seconds


def loader_cpu_s() -> float:
    """Return the CPU time of this process's other threads, and of its living descendants."""
    seconds = time.process_time() - time.thread_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def wait_until_idle() -> None:
    """Keep the trainer's core busy until the loader has filled its queue."""
    while True:
        before = loader_cpu_s()
        seconds = step() + step()
        if loader_cpu_s() - before < 0.1 * seconds:
            return


def endless(batches: dlexp.Batches) -> Iterator[object]:
    while True:
        yield from batches


def measure(words: list[str], transform: object) -> tuple[list[float], float, float]:
    """Return each round's ratio of step times, the step's seconds alone, and the loader's load.

    The load is the number of cores that the loader kept busy while batches were taken.
    """
    os.sched_setaffinity(0, [TRAINERS_CPU, *LOADERS_CPUS])  # `workers=auto` counts them all
    with dlexp.batches(words, transform=transform) as batches:
        for thread in threading.enumerate():
            os.sched_setaffinity(thread.native_id, LOADERS_CPUS)
        source = endless(batches)
        next(source)
        ratios, alone, loads = [], [], []
        wait_until_idle()
        deadline = time.monotonic() + SECONDS_PER_CASE
        while time.monotonic() < deadline or len(ratios) < 3:
            before, beside = [step() for _ in range(STEPS_PER_ROUND // 2)], []
            used, began = loader_cpu_s(), time.perf_counter()
            for _ in range(STEPS_PER_ROUND):
                next(source)
                beside.append(step())
            loads.append((loader_cpu_s() - used) / (time.perf_counter() - began))
            wait_until_idle()
            quiet = before + [step() for _ in range(STEPS_PER_ROUND // 2)]
            ratios.append(statistics.mean(beside) / statistics.mean(quiet))
            alone += quiet
    return ratios, statistics.median(alone), statistics.median(loads)


if __name__ == "__main__":
    if not LOADERS_CPUS:
        sys.exit("This benchmark needs two cores.")
    torch.set_num_threads(1)
    missed = []
    for name, (words, make) in CASES.items():
        ratios, alone_s, load = measure([*DATA, *words, *sys.argv[1:]], make and make())
        low, middle, high = (ratio - 1 for ratio in statistics.quantiles(ratios))
        print(
            f"{name:<36}{middle:+7.1%} (quartiles {low:+.1%} to {high:+.1%}, "
            f"{len(ratios)} rounds); alone {alone_s * 1000:.0f} ms; loader {load:.1f} cores",
            flush=True,
        )
        if middle > TARGET and not name.startswith("control"):
            missed.append(name)
    sys.exit(f"Over {TARGET:.0%}: {'; '.join(missed)}" if missed else 0)
