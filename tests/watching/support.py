import os
import subprocess
import sys
from pathlib import Path

from tests.support import LOOPBACK, OFFLINE, results_here

PLANTED, TIMM = (str(Path(__file__).with_name(name)) for name in ("planted.py", "with_timm.py"))


def command(verb, *words):
    return [sys.executable, "-m", "dlexp", verb, "tracking.enabled=false", *map(str, words)]


def finished(words, **variables):
    environment = os.environ | OFFLINE | LOOPBACK | variables
    return subprocess.run(words, env=environment, capture_output=True, text=True)


def watched(*words, verb="watch", status=0, **variables):
    """The finished process, and its result."""
    done = finished(command(verb, *words), **variables)
    assert done.returncode == status, done.stderr[-4000:]
    return done, max(results_here(), key=lambda result: result["started"])


def losses(done):
    return [line for line in done.stdout.splitlines() if line.startswith("loss")]


def line_of(file, text):
    lines = Path(file).read_text().splitlines()
    return next(f"{file}:{number}" for number, line in enumerate(lines, 1) if text in line)
