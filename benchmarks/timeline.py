"""What the timeline and the trace cost `loader=pipeline`.

A share of 1% is lost in the noise of whole runs. So their own CPU time is also measured directly,
as a share of the run's: the sampler's as it works, and the counters' and events' in a tight loop.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from timeit import timeit

import dlexp
from dlexp.processes.sampling import TimelineRecorder
from dlexp.tally import live

WORDS = ["loader=pipeline", "epochs=5", "tracking.enabled=false"]
CALLS = 100_000


def timed_sampler() -> list[float]:
    """Return a list that gets the CPU time of each sample."""
    spent, sample = [], TimelineRecorder._sample

    def timed(*arguments):
        began = time.thread_time()
        sample(*arguments)
        spent.append(time.thread_time() - began)

    TimelineRecorder._sample = timed
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, spent, ratios, shares = parser.parse_args().rounds, timed_sampler(), [], []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for _ in range(rounds):
            spent.clear()
            plain = dlexp.run(WORDS)
            cpu_s = sum(epoch.cpu_s for epoch in plain.epochs)
            shares.append(sum(spent) / cpu_s)
            traced = dlexp.run([*WORDS, "trace=true"])
            ratios.append(traced.summary.samples_per_s / plain.summary.samples_per_s)
        events = len(json.loads(Path(traced.folder, traced.trace).read_text())["traceEvents"])
        os.environ[live.FOLDER_VARIABLE], trace = folder, live.Tracer(CALLS)
        event_s = timeit(lambda: trace("request", 1.0, 2.0, "a/b.jpg"), number=CALLS) / CALLS
        count_s = timeit(lambda: live.count_reads(1, 1000, 0.001), number=CALLS) / CALLS
    samples = sum(epoch.samples for epoch in plain.epochs)
    print(f"sampler: {median(shares):.2%} of the CPU time")
    print(f"counters: {2 * count_s * samples / cpu_s:.2%}")  # six additions for a sample
    print(f"events: {event_s * events / cpu_s:.2%}")
    print(f"traced over plain: {median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
