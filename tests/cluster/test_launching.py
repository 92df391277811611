"""What a job learns from the process that launched it, and which GPUs it reports on."""

import ctypes
import os
import pty
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from dlexp import dispatch
from dlexp.config.jobs import expand
from dlexp.contracts import Place
from dlexp.devices.cuda import Cuda
from dlexp.processes import gpus
from dlexp.processes.sampling import TimelineRecorder
from dlexp.runtime import process_state
from dlexp.session import submitting
from dlexp.tally import live
from tests.devices.stand_ins import LateCuda

STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "n[1-4]", "SLURM_PROCID": "0"}
STEP |= {"SLURM_JOB_ID": "7", "SLURM_PTY_PORT": "40000"}
WORLD = "from dlexp.cluster.launch import Launch; print(Launch.find().world)"


@pytest.mark.parametrize(
    ("terminal", "before", "world"),
    [
        (False, "", 4),
        (True, "", 1),
        (True, "os.close(os.open(os.ttyname(0), os.O_RDWR)); os.dup2(1, 0)", 1),
        (True, "os.environ['SLURM_TASK_PID'] = str(os.getpid())", 4),
    ],
    ids=["srun from the shell", "typed in the shell", "input redirected", "srun --pty"],
)
def test_only_what_is_started_by_hand_in_an_interactive_shell_runs_alone(terminal, before, world):
    if sys.platform != "linux" and "dup2" in before:
        before = f"import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); {before}"
    ours, theirs = pty.openpty()
    with open(ours), open(theirs) as typed:
        printed = subprocess.check_output(
            [sys.executable, "-c", f"import os\n{before}\n{WORLD}"],
            env=os.environ | STEP,
            stdin=typed if terminal else subprocess.DEVNULL,
            start_new_session=True,
        )
    assert int(printed) == world


@pytest.fixture
def submit(monkeypatch):
    """Submit one job to a stand-in executor, and return the environment in which the job works."""
    import submitit

    def submit(launcher, *words):
        inherited, seen = {}, {}

        def map_array(function, numbers):
            inherited.update(os.environ)
            if launcher == "local":  # as submitit's own controller does
                inherited["CUDA_VISIBLE_DEVICES"] = ""
            raise KeyboardInterrupt

        executor = SimpleNamespace(update_parameters=submit.settings.update, map_array=map_array)
        monkeypatch.setattr(submitit, "AutoExecutor", lambda *places, **options: executor)
        command = expand([f"hydra/launcher=submitit_{launcher}", *words], sweep=True)
        command.jobs[0].save_config()
        before = dict(os.environ)
        with process_state.held(), pytest.raises(KeyboardInterrupt):
            submitting.run_all(command, {0: command.jobs[0]}, None, lambda: None)
        assert os.environ == before
        with monkeypatch.context() as in_job:
            in_job.setattr(os, "environ", inherited)
            in_job.setattr(dispatch, "perform_one", lambda *job: seen.update(os.environ))
            submitting.in_allocation(0)
        return seen

    submit.settings = {}
    return submit


@pytest.mark.parametrize(("asked", "at_once"), [(None, 1), (4, 4), (256, 256)])
def test_slurm_jobs_run_one_at_a_time_unless_asked(submit, asked, at_once):
    submit("slurm", *[f"hydra.launcher.array_parallelism={asked}"] * bool(asked))
    assert submit.settings["slurm_array_parallelism"] == at_once


def test_a_sweep_does_not_pass_its_own_allocation_on(submit, monkeypatch):
    kept = {"SLURM_CONF": "/etc/other.conf", "SBATCH_ACCOUNT": "lab", "MASTER_PORT": "29400"}
    own = STEP | {"SLURM_CPU_BIND": "mask_cpu:0x3", "WORLD_SIZE": "1", "MASTER_ADDR": "n1"}
    for name, value in (kept | own).items():
        monkeypatch.setenv(name, value)
    seen = submit("slurm")
    assert kept.items() <= seen.items() and not own.keys() & seen.keys()


@pytest.mark.parametrize(
    ("visible", "wanted", "expected"),
    [(None, "null", None), ("2,3", "null", "2,3"), ("", 1, ""), ("2,3", 1, "2"), (None, 2, "0,1")],
)
def test_a_local_job_sees_the_users_gpus(submit, monkeypatch, visible, wanted, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    seen = submit("local", f"hydra.launcher.gpus_per_node={wanted}")
    assert seen.get("CUDA_VISIBLE_DEVICES") == expected


class StandInNvml:
    """Eight GPUs, of which number n is busy for 10 n percent of the time."""

    def nvmlInit_v2(self):
        return 0

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        known = [f"GPU-uuid-{number}".encode() for number in range(8)]
        if uuid not in known:
            return 6  # NVML_ERROR_NOT_FOUND
        handle._obj.value = 100 + known.index(uuid)
        return 0

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        rates[0] = 10 * (handle.value - 100)
        return 0


@pytest.mark.parametrize(("used", "shares"), [([2, 7], [0.45]), ([], []), ([2, 9], [])])
def test_the_timeline_has_the_use_of_the_ranks_own_gpus(monkeypatch, request, used, shares):
    for function in (gpus._nvml, gpus._handle):
        function.cache_clear()
        request.addfinalizer(function.cache_clear)
    LateCuda(monkeypatch, gpu=9)
    folders = [Path(str(rank)).absolute() for rank in range(2)]
    for folder in folders:
        folder.mkdir()
    for folder, gpu in zip(folders, used, strict=False):
        monkeypatch.setenv(live.FOLDER_VARIABLE, str(folder))
        Cuda().open(Place(local_rank=gpu))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: StandInNvml())
    sampler = TimelineRecorder(folders, batch_size=4)
    sampler.start([os.getpid()] * 2)
    sampler.stop([4, 4], None)
    assert sampler.timeline.gpu_share == shares
