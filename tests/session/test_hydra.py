"""Hydra's callbacks, `chdir` and local launcher."""

import json
from pathlib import Path

import pytest
from hydra.experimental.callback import Callback
from hydra.utils import get_original_cwd

import dlexp
from dlexp.cluster.launch import Launch
from tests.support import QUICK, cli, results_here


class Noting(Callback):
    def _note(self, *facts):
        with open("calls", "a") as file:
            print(json.dumps(facts), file=file)

    def on_multirun_start(self, config, **more):
        self._note("start")

    def on_job_start(self, config, **more):
        self._note("job", config.seed, Path(config.hydra.runtime.output_dir).name)

    def on_job_end(self, config, job_return, **more):
        self._note(job_return.status.name, job_return.return_value.epochs[0].samples)

    def on_multirun_end(self, config, **more):
        self._note("end")


def writing_here():
    Path("came-from").write_text(get_original_cwd())
    return lambda batch: None


CALLBACK = f"+hydra.callbacks.mine._target_={__name__}.Noting"
CALLS = [["start"], ["job", 4, "0"], ["COMPLETED", 50], ["job", 5, "1"], ["COMPLETED", 50], ["end"]]


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_callbacks_and_chdir(numbered):
    Path("data").symlink_to(numbered)
    Path("weights.txt").write_text("1\n" * 50)
    words = ["dataset.path=data", "sampler=weighted", "sampler.weights=weights.txt", *QUICK]
    words += ["step=custom", f"step.factory._target_={__name__}.writing_here"]
    results = dlexp.sweep([*words, "seed=4,5", "hydra.job.chdir=true", CALLBACK])
    assert [result.error for result in results] == [None, None] and calls() == CALLS
    assert {Path(r.folder, "came-from").read_text() for r in results} == {str(Path.cwd())}


@pytest.mark.slow
def test_the_local_launcher_takes_turns_and_stores_no_secret(numbered):
    words = [f"dataset.path={numbered}", *QUICK, "tracking.uri=http://me:hunter2@127.0.0.1:1"]
    status, output = cli("-m", *words, "seed=4,5", "hydra/launcher=submitit_local", CALLBACK)
    assert status == 0 and "Report:" in output and "shared" not in output, output
    assert [result["status"] for result in results_here()] == ["ok", "ok"] and calls() == CALLS
    assert not [f for f in Path().rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[03-05,07],big", "gpu03"), ("r[1-2]n[08,11]-ib", "r1n08-ib")],
)
def test_slurms_variables(nodes, first):
    env = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": nodes}
    launch = Launch.find(env | {"SLURM_PROCID": "3", "SLURM_LOCALID": "1"})
    assert (launch.rank, launch.world, launch.address, launch.spare) == (3, 4, first, True)
    for other in ({"WORLD_SIZE": "1"}, {"SLURM_STEP_NODELIST": ""}):
        assert Launch.find(env | other) == Launch()
