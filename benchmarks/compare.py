"""False alarms and catches of `compare`, on separate runs of 5 repeats each.

The step is a pause, so that a slow-down of exactly 20% can be planted. Reads and threads add noise.
"""

import tempfile

import dlexp
from dlexp.processes import forkserver
from dlexp.studies.compare import THRESHOLD, Pair, judge

WORDS = "dataset=files dataset.limit=800 loader=pipeline loader.batch_size=16 step=sleep epochs=2"


def run(ms: float) -> dlexp.Result:
    with tempfile.TemporaryDirectory() as folder:
        more = [f"step.ms={ms}", "repeats=5", "tracking.enabled=false", f"hydra.run.dir={folder}"]
        return dlexp.run([*WORDS.split(), *more])


if __name__ == "__main__":
    with forkserver.kept():
        rounds = [(run(3), run(3), run(3.75)) for _ in range(20)]
    for name, side in (("itself", 1), ("20% slower", 2)):
        found = [judge(Pair("", turn[0], turn[side]), THRESHOLD, 1) for turn in rounds]
        ratios = sorted(finding.ratio.value for finding in found)
        alarms = sum(finding.regression for finding in found)
        print(f"{name}: {alarms} alarm(s) in 20; ratios {ratios[0]:.2f} to {ratios[-1]:.2f}")
