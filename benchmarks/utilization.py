"""Does utilization read true? With data that costs nothing, and with half the needed rate."""

import statistics
import sys
import tempfile

import dlexp

FREE = ["step.ms=0.375"]
CASES = {
    "one-column table, batches of 64": [
        *FREE,
        *("dataset=parquet", "dataset.synthetic.columns=1", "dataset.synthetic.count=1"),
        "loader.batch_size=64",
    ],
    "tiny files, batches of 1": [
        *FREE,
        *("dataset=files", "dataset.synthetic.size_kb=0.01", "dataset.synthetic.count=4000"),
        "loader.batch_size=1",
    ],
    "one reader at 20 ms a batch, and a 10 ms step": [
        *("dataset=files", "dataset.synthetic.size_kb=0.01", "dataset.synthetic.count=100"),
        *("loader.batch_size=1", "loader.readers=1", "storage.delay_ms=20", "step.ms=10"),
    ],
}


def utilization(words: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        common = ["loader=pipeline", "step=sleep", "tracking.enabled=false"]
        result = dlexp.run([*common, *words, f"hydra.run.dir={folder}"])
    return result.summary.utilization or sys.exit(result.error)


if __name__ == "__main__":
    rounds = [[utilization(words) for words in CASES.values()] for _ in range(3)]
    for name, values in zip(CASES, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(values):.1%} ({min(values):.1%} to {max(values):.1%})")
