"""For what share of a sample's time is the GIL held?

py-spy looks 200 times a second whether a thread of it holds the GIL. That
share of the wall time is divided by the cores that it used. It needs `pip install py-spy`. Its
arguments are overrides, such as `dataset.transform._target_=recipes.reference`.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SECONDS, RATE = 15, 200
LOOP = """
import dlexp, sys
with dlexp.batches(["loader=pipeline", "loader.workers=2", *sys.argv[1:]]) as batches:
    while True:
        print(sum(len(batch["id"]) for batch in batches), flush=True)
"""

if __name__ == "__main__":
    command = [sys.executable, "-c", LOOP, *sys.argv[1:]]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as child,
        tempfile.NamedTemporaryFile("r") as file,
    ):
        child.stdout.readline()
        process, start = psutil.Process(child.pid), time.perf_counter()
        before = sum(process.cpu_times()[:2])
        spy = f"py-spy record --gil --nonblocking -f raw -d {SECONDS} -r {RATE}"
        spy += f" -p {child.pid} -o {file.name}"
        said = subprocess.run(spy.split(), capture_output=True, text=True, check=True).stdout
        cores = (sum(process.cpu_times()[:2]) - before) / (time.perf_counter() - start)
        child.kill()
        # A sample that py-spy could not read is one in which Python was running.
        held = sum(int(line.split()[-1]) for line in file) + int(
            re.search(r"Errors: (\d+)", said)[1]
        )
    print(f"{held} of {SECONDS * RATE} on {cores:.2f} cores: {held / SECONDS / RATE / cores:.1%}")
