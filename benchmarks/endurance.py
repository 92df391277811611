"""Memory, threads and open files over 200 epochs, with a loader's processes included."""

import sys

import psutil

import dlexp

CONFIGS = (
    "dataset.limit=128 dataset.recipe=train",
    "dataset.limit=128 loader.processes=2 loader.batch_size=32",
    "dataset.limit=128 loader.decoded_cache=memory",
    "dataset=shards dataset.limit=64 storage=s3",
    "dataset=parquet dataset.limit=131072",
    "dataset=graph dataset.limit=2048",
)


def state() -> str:
    family = [psutil.Process(), *psutil.Process().children()]
    family = [process for process in family if "keeper.py" not in " ".join(process.cmdline())]
    memory = sum(process.memory_full_info().pss for process in family)
    threads, files = (
        sum(getattr(p, name)() for p in family) for name in ("num_threads", "num_fds")
    )
    return f"{memory / 1e6:.0f} MB, {threads} threads, {files} files"


if __name__ == "__main__":
    for config in sys.argv[1:] or CONFIGS:
        seen = []
        with dlexp.batches(["loader=pipeline", *config.split()]) as batches:
            for epoch in range(1, 201):
                sum(1 for _ in batches)
                seen += [f"after {epoch}: {state()}"] if epoch in (20, 100, 200) else []
        print(f"{config}: {'; '.join(seen)}", flush=True)
