"""The CPU time of listing and reading JSON, and the peak memory of its worst cases.

    python benchmarks/json_lines.py speed --against /path/to/another/checkout
    python benchmarks/json_lines.py memory

`speed` runs the two trees in turns, each in a fresh process, and prints the least CPU time of each.
"""

import argparse
import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

HERE = Path(__file__).absolute()
COMMON = ["dataset=records", "loader=pipeline"]


def write_speed_cases(root: Path) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=rng.randint(2, 9))) for _ in range(5000)]
    cyrillic = ["".join(rng.choices("жзийклфцчш", k=rng.randint(2, 9))) for _ in range(5000)]
    cases = {
        "short": ({"n": n, "text": rng.choice(words), "x": n / 7} for n in range(150_000)),
        "documents": (
            {"text": " ".join(rng.choices(words, k=330)) + "\n", "url": f"page/{n}"}
            for n in range(20_000)
        ),
        "escaped": ({"text": " ".join(rng.choices(cyrillic, k=200))} for _ in range(4000)),
        "ids": ({"ids": rng.choices(range(50_000), k=512)} for _ in range(4000)),
    }
    for name, rows in cases.items():
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        (root / f"{name}.jsonl").write_bytes(data)
        if name in ("short", "documents"):
            (root / f"{name}.jsonl.gz").write_bytes(gzip.compress(data, 1))


def time_files(root: Path) -> None:
    """Print each file's CPU seconds for listing and for one epoch, as JSON."""
    import dlexp

    seconds, files = {}, sorted(root.glob("*.jsonl*"))
    for file in [files[-1], *files, *files]:  # the first one pays for the imports
        began = time.process_time()
        with dlexp.batches([*COMMON, f"dataset.path={file}", "loader.batch_size=256"]) as batches:
            listed = time.process_time()
            for _ in batches:
                pass
            now = [listed - began, time.process_time() - listed]
        seconds[file.name] = list(map(min, now, seconds.get(file.name, now)))
    print(json.dumps(seconds))


def speed(root: Path, against: Path | None, rounds: int) -> None:
    write_speed_cases(root)
    trees = [HERE.parents[1], *([against] if against else [])]
    runs: dict[Path, list[dict[str, list[float]]]] = {tree: [] for tree in trees}
    for tree in trees * rounds:
        command = [sys.executable, HERE, "child", "--root", root]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree)})
        runs[tree].append(json.loads(output))
    print("CPU seconds of listing + one epoch, for", " and ".join(map(str, trees)))
    for name in runs[trees[0]][0]:
        best = [map(min, zip(*(run[name] for run in runs[tree]), strict=True)) for tree in trees]
        print("|", name, "|", " | ".join("{:.2f} + {:.2f}".format(*pair) for pair in best), "|")


def write_parts(path: Path, parts: Iterable[tuple[bytes, int]]) -> None:
    """Write each part that many times. For a .gz, each copy is a member, which is quick to make."""
    with path.open("wb") as file:
        for part, count in parts:
            stored = gzip.compress(part, 1) if path.suffix == ".gz" else part
            for _ in range(count):
                file.write(stored)


def memory(root: Path, only: str) -> None:
    def line(size: int) -> bytes:
        return b'{"a": "' + b"x" * size + b'"}\n'

    blanks = [(line(1), 1), (b"\n" * 10**6, 200), (line(1), 1)]
    # A child's peak starts from its parent's, so this process must hold no large part.
    long_line = [(b'{"a": "', 1), (b"x" * 10**6, 200), (b'"}\n', 1)]
    shuffled = ["sampler=shuffle", "loader.batch_size=2"]
    cases = {
        "two lines": ("a.jsonl", [(line(1), 2)], []),
        "200 million blank lines": ("a.jsonl", blanks, []),
        "200 million blank lines, gzip": ("a.jsonl.gz", blanks, []),
        "4,000 lines of 1 MB, then 20 million short ones, gzip": (
            "a.jsonl.gz",
            [(line(10**6), 4000), (line(1) * 10**5, 200)],
            ["loader.batch_size=1"],
        ),
        "3,000 lines of 4 MB, gzip, shuffled": ("a.jsonl.gz", [(line(4 * 10**6), 3000)], shuffled),
        "an array of 1 GB, gzip": (
            "a.json.gz",
            [(b"[", 1), ((line(2000) + b",") * 500, 1000), (line(1) + b"]", 1)],
            shuffled,
        ),
        "one line of 63 MB": ("a.jsonl", [long_line[0], (b"x" * 10**6, 63), long_line[2]], []),
        "one line of 200 MB": ("a.jsonl", long_line, []),
        "one line of 200 MB, gzip": ("a.jsonl.gz", long_line, []),
        "one line of 4 GB, gzip": ("a.jsonl.gz", [(b'{"a": "', 1), (b"x" * 10**6, 4000)], []),
    }
    for title, (name, parts, more) in cases.items():
        if not re.search(only, title):
            continue
        write_parts(root / name, parts)
        words = [*COMMON, f"dataset.path={root / name}", *more]
        code = f"import dlexp; print('a batch of', len(next(iter(dlexp.batches({words})))['id']))"
        process = subprocess.Popen(
            [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert process.stdout is not None
        last = process.stdout.read().decode().strip().splitlines()[-1]
        usage = os.wait4(process.pid, 0)[2]
        peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        cpu_s = usage.ru_utime + usage.ru_stime
        print(f"| {title} | {peak_mb:,.0f} MB | {cpu_s:.0f} s | {last[:130]} |", flush=True)
        (root / name).unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "memory", "child"])
    parser.add_argument("--against", type=Path, help="another checkout of dlexp")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern that chooses memory cases")
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part == "child":
        time_files(arguments.root)
        return
    with tempfile.TemporaryDirectory() as folder:
        if arguments.part == "speed":
            speed(Path(folder), arguments.against, arguments.rounds)
        else:
            memory(Path(folder), arguments.only)


if __name__ == "__main__":
    main()
