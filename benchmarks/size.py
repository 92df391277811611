"""Fit `dlexp size` on one core and one rank, and measure two ranks on two cores."""

import argparse
import os
import tempfile
from statistics import median

import dlexp

WORKLOADS = {
    "CPU-bound": ["step.ms=20"],
    "latency-bound": ["step.ms=20", "storage.delay_ms=50", "loader.workers=4"],
}
COMMON = ["step=sleep", "loader.batch_size=16", "tracking.enabled=false"]
PLAN = ["size.accelerators=2", "size.cores=2", "size.loaders=[]", "size.budget_s=1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    args, cpus = parser.parse_args(), sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in args.names:
            words, ratios = WORKLOADS[name], []
            for _ in range(args.rounds):
                os.sched_setaffinity(0, cpus[:1])
                predicted = dlexp.size([*COMMON, *words, *PLAN]).sizing.node_samples_per_s
                os.sched_setaffinity(0, cpus[:2])
                result = dlexp.run([*COMMON, *words, "ranks=2", "epochs=2", "duration_s=6"])
                ratios.append(predicted / result.summary.samples_per_s)
            spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{name}: predicted over measured {spread}", flush=True)


if __name__ == "__main__":
    main()
