import os
import subprocess
import sys
from pathlib import Path

from dlexp.results.script import Cost, LoaderRank, ScriptLoader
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


def seen_loader(
    kind="dataset", cpu_ms=10, blocked_ms=0, wait_share=0.5, startup_s=0.01, **settings
):
    """Made-up figures of a loader with batches of 4, a step of 20 ms, and two epochs of 5 s."""
    defaults = {"num_workers": 2, "prefetch_factor": 2, "persistent_workers": False}
    times = {"wait_share": wait_share, "step_ms": 20}
    return ScriptLoader(
        where="train.py:1",
        role="training",
        settings=defaults | {"iterable": False, "compiled": False} | settings,
        batches=100,
        samples=400,
        seconds=10,
        startup_s=[startup_s] * 2,
        setup_s=0,
        costliest=[Cost(name="f", kind=kind, share=1, cpu_ms=cpu_ms, blocked_ms=blocked_ms)],
        ranks=[LoaderRank(rank=0, batches=100, fetch_ms=4 * (cpu_ms + blocked_ms), **times)],
        **times,
    )
