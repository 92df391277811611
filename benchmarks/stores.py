"""Images on a local MinIO, with and without a delay on each read. It needs `make services`.

Configs take turns. Each figure is over a fresh process's later epochs, and ratios are taken
within a round.
"""

import argparse
import statistics
import sys
import tempfile

import dlexp
from dlexp.cli import main as command
from dlexp.demo.servers import Servers, real

PIPELINE = "loader=pipeline storage.delay_ms=20"
CONFIGS = (
    "loader=pipeline",
    PIPELINE,
    f"{PIPELINE} storage.client=boto3",
    f"{PIPELINE} storage.client=s3fs",
    *(
        f"loader=torch storage.delay_ms=20 storage.client=boto3 loader.workers={workers}"
        for workers in (4, 8, 16, 32)
    ),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not real.has_minio():
        sys.exit("MinIO is not installed: run `make services`.")

    rates: dict[str, list[float]] = {name: [] for name in args.configs}
    with Servers() as servers, tempfile.TemporaryDirectory() as folder:
        settings = servers.get(real.minio).settings
        common = ["storage=s3", "dataset.path=s3://bench/images", "tracking.enabled=false"]
        common += [f"storage.{key}={value}" for key, value in settings.items() if value]
        if command(["generate", *common]):
            sys.exit(1)
        for turn in range(args.rounds):
            for name in list(rates)[:: -1 if turn % 2 else 1]:
                result = dlexp.run([*common, *name.split(), f"hydra.run.dir={folder}"])
                if result.status != "ok":
                    sys.exit(result.error)
                rates[name].append(result.summary.samples_per_s)
                print(f"round {turn}: {name}: {rates[name][-1]:.0f} samples/s", file=sys.stderr)

    print("| Config | samples/s | Ratio to the first: median (range) |\n|---|---|---|")
    for name, rounds in rates.items():
        ratios = [rate / base for rate, base in zip(rounds, rates[args.configs[0]], strict=True)]
        print(
            f"| `{name}` | {statistics.median(rounds):.0f} | {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) |"
        )


if __name__ == "__main__":
    main()
