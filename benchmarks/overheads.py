"""What dlexp itself costs per batch, refused override and tiny run, and the pause's error."""

import statistics
import subprocess
import sys
import tempfile
import time

import torch

import dlexp
from dlexp.devices.cpu import Cpu
from dlexp.measure.audit import IdCounter
from dlexp.measure.loop import timed_pass


def loop_microseconds(step) -> float:
    batch, count = {"id": torch.arange(64)}, 200_000
    timing = timed_pass((batch for _ in range(count)), Cpu().open(), step, IdCounter(64), [0])
    return timing.seconds / count * 1e6


def command_seconds(status: int, *words: str) -> float:
    """In a fresh folder, so that making the MLflow database is included."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "dlexp", *words], cwd=folder, capture_output=True
        )
        seconds = time.perf_counter() - start
    if done.returncode != status:
        sys.exit(done.stderr.decode())
    return seconds


def pause_error(ms: float) -> float:
    """While decoding keeps every core busy."""
    words = ["loader=pipeline", "loader.batch_size=4", "step=sleep", f"step.ms={ms}", "epochs=1"]
    with tempfile.TemporaryDirectory() as folder:
        (epoch,) = dlexp.run([*words, "tracking.enabled=false", f"hydra.run.dir={folder}"]).epochs
    return epoch.stages["step"] / epoch.batches / (ms / 1000) - 1


def main() -> None:
    for ms in (0.375, 10):
        print(f"pause of {ms} ms: {pause_error(ms):+.2%}")
    figures = {
        "timed loop, microseconds a batch": lambda: loop_microseconds(lambda batch: None),
        "bad override, s": lambda: command_seconds(2, "loader.wrkers=2"),
        "tiny run, s": lambda: command_seconds(0, "dataset.limit=64", "epochs=1"),
    }
    for name, measure in figures.items():
        values = [measure() for _ in range(5)]
        print(f"{name}: median {statistics.median(values):.2f}, worst {max(values):.2f}")


if __name__ == "__main__":
    main()
