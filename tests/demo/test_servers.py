"""Runs that start their own servers, and what they leave behind."""

import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

import dlexp
from dlexp.demo.servers import Servers, real
from tests.support import (
    QUICK,
    SMALL,
    checked_ids,
    cli,
    eventually,
    keys_of,
    mlflow_runs,
    needs,
    read_until,
    results_here,
    start,
    upload,
)

pytestmark = pytest.mark.slow

FEW = ["dataset=files", "dataset.synthetic.count=30", "dataset.synthetic.size_kb=2", "epochs=1"]


@pytest.fixture
def scratch(monkeypatch):
    """The temporary folder of the commands that a test starts. Short, since sockets go in it."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def test_without_services_emulators_run_once_say_so_and_are_not_ranked(scratch, monkeypatch):
    monkeypatch.setenv("DLEXP_SERVICES_DIR", str(scratch / "none"))
    monkeypatch.setenv("PATH", str(scratch / "none"))
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    status, output = cli("-m", "storage=s3,alluxio_s3,alluxio,gcs,alluxio_fuse", *FEW)
    *fine, fuse = results_here()
    assert status == 1 and "make services" in fuse["error"]
    names = ["moto", "moto", "Alluxio page emulator", "gcp-storage-emulator"]
    assert [result["environment"]["local_server"]["name"] for result in fine] == names
    assert [r["ran"]["storage"] for r in fine] == ["s3", "alluxio_s3", "alluxio_pages", "gcs"]
    assert len({result["epochs"][0]["bytes_read"] for result in fine}) == 1
    assert all("do not describe a real cluster" in result["warnings"][0] for result in fine)
    assert output.count("starting a local moto") == 1
    assert sum(line.startswith("- ") for line in output.splitlines()) == 4
    runs = {run.info.run_name for run in mlflow_runs()[1]}
    assert "storage=s3 (emulated by moto, not a real cluster)" in runs
    assert not list(scratch.glob("dlexp-*"))


def test_a_folder_is_copied_only_when_asked(numbered):
    words = ["storage=alluxio_pages", f"dataset.path={numbered}", *SMALL, "loader=pipeline"]
    with pytest.raises(dlexp.UsageError, match=r"storage\.local=true"):
        dlexp.batches(words)
    before = set(psutil.Process().children(recursive=True))
    with dlexp.batches([*words, "storage.local=true", "storage.page_size=256"]) as batches:
        assert [sample for batch in batches for sample in checked_ids(batch)] == list(range(50))
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("storage", "number"), [("alluxio_fuse", signal.SIGINT), ("alluxio_pages", signal.SIGKILL)]
)
def test_no_server_or_mount_outlives_a_run(scratch, storage, number):
    needs(storage != "alluxio_fuse" or real.has_alluxio_fuse(), "Alluxio with FUSE")
    words = [f"storage={storage}", *FEW, "step=sleep", "step.ms=60000", "tracking.enabled=false"]

    def mounts():
        return [p for p in psutil.disk_partitions(all=True) if str(scratch) in p.mountpoint]

    with start(*words, start_new_session=True) as run:
        read_until(run, "epoch 0")
        family = psutil.Process(run.pid).children(recursive=True)
        assert len(mounts()) == (storage == "alluxio_fuse")
        assert list(scratch.glob("dlexp-server-*"))
        os.killpg(run.pid, number)
        run.wait()

    def gone():
        alive = [p for p in psutil.process_iter(["status"]) if p in family]
        ended = all(p.info["status"] == psutil.STATUS_ZOMBIE for p in alive)
        return ended and not mounts() and not list(scratch.glob("dlexp-server-*"))

    assert gone() if number == signal.SIGINT else eventually(gone)


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_a_server_killed_mid_epoch_fails_the_run_with_the_cause(numbered, loader):
    needs(real.has_minio(), "MinIO")
    with Servers() as own:
        server = own.get(real.minio)
        upload(numbered, server.backing.open("val"))
        words = ["storage=s3", *keys_of(server.settings), "dataset.path=s3://bench/val", *QUICK]
        slow = ["loader.batch_size=1", "step=sleep", "step.ms=100", "epochs=50", "on_error=skip"]
        with start(*words, *slow, f"loader={loader}") as run:
            read_until(run, "epoch 0")
            server.daemon.process.kill()
            assert run.wait() == 1
    (result,) = results_here()
    assert f".jpg at {server.settings['endpoint']}" in result["error"]
    assert "the connection was refused" in result["error"]


@pytest.mark.slow
def test_two_profiles_sweep_over_one_path_and_leave_no_secret(minio, numbered, tmp_path):
    secret, endpoint = minio.settings["secret_key"], minio.settings["endpoint"]
    upload(numbered, minio.backing.open("east/val"))
    with Servers() as own:
        west = own.get(real.minio)
        upload(numbered / "class01", west.backing.open("west/val"))
        password = west.settings["secret_key"]
        login = west.settings["endpoint"].replace("//", f"//dlexp:{password}@")
        (tmp_path / "storage").mkdir()
        for name, keys in {
            "east": f"endpoint: {endpoint}\naccess_key: dlexp\nsecret_key: '{secret}'",
            "west": f"endpoint: {login}",
        }.items():
            text = f"defaults: [s3]\nroot: s3://bench/{name}\n{keys}\n"
            (tmp_path / f"storage/{name}.yaml").write_text(text)
        words = ["dataset=files", "dataset.path=val", "epochs=1", "-cd", tmp_path]
        status, first = cli("-m", "storage=east,west", *words)
        assert status == 0, first
        assert [result["epochs"][0]["samples"] for result in results_here()] == [50, 10]
        # On the command line, in a sweep, and in a run that fails.
        typed = [f"storage.endpoint={login}", "storage.root=s3://bench/west,s3://nope"]
        _, second = cli("-m", "storage=s3", *typed, *words)
        _, third = cli("storage=east", f"storage.secret_key=a b,'{secret}", *words)
    assert "NoSuchBucket" in second and "SignatureDoesNotMatch" in third
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert {"mlflow.db", "multirun.yaml", "overrides.yaml"} <= {path.name for path in files}
    everything = (first + second + third).encode() + b"".join(path.read_bytes() for path in files)
    assert secret.encode() not in everything and password.encode() not in everything
