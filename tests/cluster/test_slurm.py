"""Real Slurm: two nodes with names and CPUs of their own, in a namespace with no route out."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from dlexp.processes.groups import end_groups
from tests.support import QUICK, eventually, mlflow_runs, noted, noting, read_until, results_here

pytestmark = pytest.mark.alone

CONFIG = """
ClusterName=test
SlurmctldHost=head(10.78.0.1)
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
NodeName=n1 NodeAddr=10.78.0.1 Port=7001 CPUs=2
NodeName=n2 NodeAddr=10.78.0.1 Port=7002 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder, namespace):
        self.folder, self.namespace, self.processes = folder, namespace, []

    def start(self, *words, host="head"):
        setup = f'hostname {host} && mount --bind {self.folder}/hosts /etc/hosts && exec "$@"'
        inside = [
            "ip",
            "netns",
            "exec",
            self.namespace,
            "unshare",
            "--uts",
            "sh",
            "-c",
            setup,
            "sh",
        ]
        process = subprocess.Popen(
            [*inside, *map(str, words)],
            env=os.environ | {"SLURM_CONF": f"{self.folder}/slurm.conf"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def run(self, *words):
        process = self.start(*words)
        output = process.communicate()[0]
        return process.returncode, output


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    folder, namespace = Path(tempfile.mkdtemp()), f"dlexp-slurm-{os.getpid()}"
    folder.chmod(0o755)
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # nothing uses it
    (folder / "hosts").write_text("127.0.0.1 localhost\n10.78.0.1 head n1 n2\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    cluster = Slurm(folder, namespace)
    subprocess.run(["ip", "netns", "add", namespace], check=True)
    try:
        links = ["link add one type veth peer name two", "address add 10.78.0.1/24 dev one"]
        for line in (*links, "link set lo up", "link set one up", "link set two up"):
            subprocess.run(["ip", "-n", namespace, *line.split()], check=True)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        cluster.start("munged", "-F", "-f", f"--socket={folder}/munge.socket", *files)
        eventually((folder / "munge.socket").exists)
        quietly = ["sh", "-c", f'exec "$@" >>{folder}/log 2>&1', "sh"]
        cluster.start(*quietly, "slurmctld", "-D")
        for node in ("n1", "n2"):
            cluster.start(*quietly, "slurmd", "-D", "-N", node, host=node)
        eventually(lambda: cluster.run("sinfo", "-h", "-o", "%D %t")[1].strip() == "2 idle")
        yield cluster
    finally:
        print(*(file.read_text() for file in folder.glob("*log")))  # pytest shows it on a failure
        cluster.run("scancel", "--partition=all")
        end_groups([process for process in cluster.processes if process.poll() is None])
        subprocess.run(["ip", "netns", "delete", namespace], check=False)
        shutil.rmtree(folder, ignore_errors=True)


DLEXP = [sys.executable, "-m", "dlexp"]


@pytest.mark.parametrize("tasks", [1, 2])
def test_two_nodes_under_srun(slurm, numbered, tmp_path, tasks):
    words = [f"dataset.path={numbered}", *QUICK, "loader.workers=0", *noting(tmp_path)]
    bound = ["sh", "-c", 'exec taskset -c "$SLURM_LOCALID" "$@"', "sh"]
    status, output = slurm.run("srun", "-N2", f"--ntasks-per-node={tasks}", *bound, *DLEXP, *words)
    assert status == 0, output
    (result,) = results_here()
    nodes = [(node["host"], node["ranks"], node["cpus"]) for node in result["topology"]]
    assert nodes == [("n1", tasks, tasks), ("n2", tasks, tasks)]
    assert noted(tmp_path) == list(range(50))


def test_srun_from_an_interactive_shell(slurm, numbered, tmp_path):
    words = [f"dataset.path={numbered}", *QUICK, "loader.workers=0", *noting(tmp_path)]
    find = "from dlexp.cluster.launch import Launch; print('world', Launch.find().world)"
    Path("typed.sh").write_text(
        f"{shlex.join([sys.executable, '-c', find])} </dev/null >by_hand\n"
        f"srun --overlap -N2 -n2 {shlex.join([*DLEXP, *words])} </dev/null\n"
    )
    shell = ["srun", "-N2", "--pty", "sh", "-c", '[ "$SLURM_PROCID" = 1 ] || sh typed.sh']
    in_terminal = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
    status, output = slurm.run(sys.executable, "-c", in_terminal, *shell)
    assert status == 0 and Path("by_hand").read_text() == "world 1\n", output
    (result,) = results_here()
    assert [node["host"] for node in result["topology"]] == ["n1", "n2"]
    assert noted(tmp_path) == list(range(50))


def test_a_sweep_with_a_job_that_is_cancelled_and_resumed(slurm, numbered, tmp_path):
    words = [f"dataset.path={numbered}", *QUICK, "tracking.enabled=true", "hydra.sweep.dir=sweep"]
    words += ["hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2", "loader.workers=0"]
    words += [
        "hydra.launcher.array_parallelism=2",
        "step=custom",
        "step.factory._target_=tests.user_code.held",
        f"step.factory.folder={tmp_path}",
    ]
    sweep = slurm.start(*DLEXP, "-m", *words, "step.factory.name=a,b")
    job = re.search(r"is job (\S+)", read_until(sweep, "name=b is job"))[1]
    eventually(lambda: (tmp_path / "a began").exists() and (tmp_path / "b began").exists(), 120)
    assert slurm.run("scancel", job)[0] == 0
    (tmp_path / "a may go on").touch()
    output = sweep.communicate()[0]
    assert sweep.returncode == 1 and "--resume" in output, output
    assert "It shared n1 with step.factory.name=b" in output, output
    first = Path("sweep/0/result.json").read_bytes()

    (tmp_path / "b may go on").touch()
    status, output = slurm.run(*DLEXP, "--resume", "sweep")
    assert status == 0 and output.count("is job") == 1, output
    assert Path("sweep/0/result.json").read_bytes() == first
    for result in results_here():
        assert result["status"] == "ok" and len(result["topology"]) == 2
    assert Path("sweep/report.csv").read_text().count(",ok,") == 2
    assert [run.info.status for run in mlflow_runs()[1]] == ["FINISHED"] * 2
