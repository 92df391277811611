"""Full disks, read-only folders, and what they leave behind."""

import resource
import sqlite3
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

import dlexp
from tests.datasets.test_custom import custom
from tests.support import QUICK, cli, mlflow_runs, mounting


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [[], ["-m", "repeats=2"]], ids=["run", "sweep"])
def test_figures_are_shown_if_the_result_cannot_be_stored(numbered, sweep):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16384, 16384))

    words = ["dataset=files", f"dataset.path={numbered}", "loader.workers=0", "epochs=20"]
    status, output = cli(*words, *sweep, "tracking.enabled=false", preexec_fn=limit)
    assert status == 1 and "Traceback" not in output
    assert "result.json: File too large. Free some space" in output
    assert "samples/s" in output.partition("File too large. Free")[2] and "Result: " not in output
    assert not list(Path().rglob("*.partial"))


@pytest.mark.slow
def test_a_full_temporary_folder(numbered, monkeypatch):
    Path("small").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("small").absolute()))
    prefix = mounting("mount -t tmpfs -o size=12k tmpfs small")
    status, output = cli(f"dataset.path={numbered}", *QUICK, prefix=prefix)
    assert status == 1 and "set TMPDIR" in output and "Traceback" not in output


@pytest.mark.slow
def test_a_small_dev_shm_under_a_users_dataset():
    prefix = mounting("mount -t tmpfs -o size=16m tmpfs /dev/shm")
    status, output = cli(*custom("Large", "loader=torch"), prefix=prefix)
    assert status == 1 and "shared memory" in output.splitlines()[-2]
    assert cli(*custom("Large", "loader=pipeline"), prefix=prefix)[0] == 0


@pytest.mark.slow
def test_a_read_only_install_and_home(numbered, monkeypatch):
    package = Path(find_spec("dlexp").origin).parent
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    prefix = mounting(f"mount --bind -o ro {package} {package} && mount -t tmpfs -o ro none home")
    status, output = cli(f"dataset.path={numbered}", *QUICK, "loader=pipeline", prefix=prefix)
    assert status == 0 and output.count("Set NUMBA_CACHE_DIR") == 1, output


@pytest.mark.slow
@pytest.mark.parametrize("holds_a_row", [False, True])
def test_a_half_made_database_is_made_anew_but_never_one_that_holds_anything(
    numbered, holds_a_row, capsys
):
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        database.execute("CREATE TABLE experiments (experiment_id INTEGER PRIMARY KEY)")
        database.execute("CREATE TABLE notes (text)")
        database.executemany("INSERT INTO notes VALUES (?)", [("mine",)] if holds_a_row else [])
    words = ["dataset=files", f"dataset.path={numbered}", "loader.workers=0", "epochs=1"]
    assert dlexp.run(words).status == "ok"
    said = capsys.readouterr().err
    if holds_a_row:
        with closing(sqlite3.connect("mlflow.db")) as database:
            assert database.execute("SELECT * FROM notes").fetchall() == [("mine",)]
        assert "Could not log" in said
    else:
        assert "was half made" in said and len(mlflow_runs()[1]) == 1
