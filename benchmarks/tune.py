"""`tune` against the full grid. Both winners are then measured again, taking turns."""

import statistics
import sys
import tempfile
import time

import dlexp

GRID = "loader=torch,pipeline loader.workers=1,2,8 loader.prefetch=2,4 loader.readers=32,128"
WORKLOADS = {
    "images": ("dataset.synthetic.count=500 loader.batch_size=16", "dataset.decoder=pillow,turbo"),
    "slow-store": ("dataset=files dataset.limit=1000 loader.batch_size=16 storage.delay_ms=10", ""),
    "parquet": ("dataset=parquet dataset.synthetic.count=20 storage.delay_ms=40", ""),
}


def timed(function, *words):
    with tempfile.TemporaryDirectory() as folder:
        places = [f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}", "tracking.enabled=false"]
        start = time.perf_counter()
        return function([*" ".join(words).split(), *places]), time.perf_counter() - start


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        words, more = WORKLOADS[name]
        timed(dlexp.run, words, "loader=pipeline epochs=1")  # generates the data
        grid, grid_s = timed(dlexp.sweep, words, GRID, more)
        best = max(grid, key=lambda result: result.summary.samples_per_s).name
        result, tune_s = timed(dlexp.tune, words, f"tune.budget_s={grid_s / 4.5} tune.trial_s=1")
        found = " ".join(result.tuning.overrides)
        ratios = []
        for _ in range(4):
            ours, theirs = (
                timed(dlexp.run, words, w, "epochs=5")[0].summary for w in (found, best)
            )
            ratios.append(ours.samples_per_s / theirs.samples_per_s)
        print(
            f"{name}: {len(grid)} jobs in {grid_s:.0f} s give {best}; tune in {tune_s:.0f} s gives "
            f"{found}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
