"""Runs that are killed, stall or collide."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import dlexp
from tests.support import QUICK, cli, eventually, gone, mlflow_runs, read_until, results_here, start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "status", "cause", "tracked"),
    [
        ("supervisor", signal.SIGINT, 130, "SIGINT", "KILLED"),
        ("supervisor", signal.SIGTERM, 143, "SIGTERM", None),
        ("trial", signal.SIGKILL, 1, "killed by SIGKILL", "FAILED"),
        ("worker", signal.SIGKILL, 1, "worker", None),
        ("supervisor", signal.SIGKILL, -9, None, None),
    ],
)
def test_a_killed_run_leaves_its_cause_and_nothing_else(
    numbered, tmp_path, victim, number, status, cause, tracked
):
    words = [
        *QUICK,
        f"tracking.enabled={bool(tracked)}",
        "epochs=10000",
        "step=sleep",
        "step.ms=20",
    ]
    process = start(f"dataset.path={numbered}", *words, env=os.environ | {"TMPDIR": tmp_path})
    read_until(process, "epoch 0:")
    servers = psutil.Process(process.pid).children()
    (trial,) = [child for server in servers for child in server.children()]
    workers = trial.children()
    assert len(workers) == 2
    os.kill({"supervisor": process, "trial": trial, "worker": workers[0]}[victim].pid, number)
    output = process.communicate(timeout=60)[0]

    assert process.returncode == status
    eventually(lambda: all(map(gone, [trial, *workers, *servers])))
    eventually(lambda: not list(tmp_path.glob("dlexp-*")))
    if cause:
        for owner in (trial, *workers):  # other tests have segments of their own
            assert not list(Path("/dev/shm").glob(f"torch_{owner.pid}_*"))
        assert "Traceback" not in output
        (result,) = results_here()
        assert result["status"] == "failed"
        assert cause in result["error"]
        assert result["epochs"]
        assert not tracked or [run.info.status for run in mlflow_runs()[1]] == [tracked]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("loader=pipeline", "013.jpg"),
        ("loader=torch", "008.jpg"),
        ("loader=pipeline loader.workers=0 loader.prefetch=0", "8 samples into epoch 0"),
    ],
)
def test_a_stall_fails_the_run(numbered, mode, names):
    words = ["storage._target_=tests.fakes.Hanging", "stall_timeout_s=2", "dataset.decoder=turbo"]
    result = dlexp.run([f"dataset.path={numbered}", *QUICK, *words, *mode.split()])
    assert "stall_timeout_s" in result.error
    assert names in result.error


@pytest.mark.slow
def test_two_runs_start_at_once_on_a_fresh_folder(tmp_path):
    words = [*QUICK, "tracking.enabled=true", "loader=pipeline", "dataset.synthetic.count=300"]
    processes = [
        start(*words, env={**os.environ, "DLEXP_CACHE_DIR": str(tmp_path)}) for _ in range(2)
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert sum("generating" in output for output in outputs) == 1
    assert [run.info.status for run in mlflow_runs()[1]] == ["FINISHED"] * 2


def test_a_wrong_path_is_bad_usage_with_a_result():
    status, output = cli("dataset.path=typo (1)=é", *QUICK)
    assert status == 2
    assert "typo (1)=é: it is empty or does not exist" in output
    assert results_here()[0]["status"] == "failed"


def test_nothing_is_written_into_a_dataset():
    with pytest.raises(dlexp.UsageError, match="never writes into one"):
        dlexp.run(["dataset.path=."])
    assert not list(Path().iterdir())
