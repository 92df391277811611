"""No fault hangs a trainer, and nothing of dlexp outlives one."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import dlexp
from dlexp.errors import StallError
from dlexp.runtime import watchdog
from dlexp.storage.posix import Folder
from tests.datasets.test_custom import custom, epoch
from tests.support import SMALL, eventually, gone, python, ray_folders, slow, whole_epoch

SYNCHRONOUS = ["loader=pipeline", "loader.workers=0", "loader.prefetch=0"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [SYNCHRONOUS, ["loader.workers=0"]], ids=["pipeline", "torch"])
def test_a_read_that_hangs_in_the_trainers_own_thread(numbered, mode):
    words = [f"dataset.path={numbered}", "storage._target_=tests.fakes.Hanging", *SMALL, *mode]
    before = signal.getsignal(signal.SIGURG)
    with pytest.raises(StallError, match=r"0\.2 s while waiting for the read of .*013\.jpg"):
        whole_epoch(*words, "stall_timeout_s=0.2", "on_error=skip")
    assert signal.getsignal(signal.SIGURG) is before


@pytest.mark.slow
def test_a_users_code_that_hangs_there_is_named_and_not_skipped():
    words = custom("Stuck", "loader.workers=0", "on_error=skip", "stall_timeout_s=0.2", bad=9)
    with pytest.raises(StallError, match=r"in __getitem__ \(user_code\.py"):
        epoch(words)


@pytest.mark.slow
def test_a_long_step_is_no_stall():
    with dlexp.batches(custom("Squares", "loader.workers=0", "stall_timeout_s=0.1")) as batches:
        remaining = iter(batches)
        next(remaining)
        time.sleep(3)
        assert len(list(remaining)) == 2


def test_the_first_read_that_times_out_ends_the_batch(numbered, monkeypatch):
    reads = []

    def silent(store, read, *more):
        reads.append(read)
        raise StallError("The store is silent.")

    monkeypatch.setattr(Folder, "read", silent)
    with pytest.raises(StallError, match="is silent"):
        whole_epoch(f"dataset.path={numbered}", *SMALL, *SYNCHRONOUS)
    assert len(reads) == 1


@pytest.mark.slow
def test_a_listing_that_hangs(numbered, monkeypatch):
    monkeypatch.setattr(Folder, "list", lambda *given: time.sleep(600))
    with pytest.raises(StallError, match=f"the listing of {numbered}"):
        dlexp.batches([f"dataset.path={numbered}", "stall_timeout_s=0.2"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", ["loader=torch", "loader=pipeline loader.processes=2", "dataset=custom"]
)
def test_a_frozen_worker(numbered, mode):
    if mode == "dataset=custom":
        words = custom("Squares", "loader=pipeline", "loader.workers=1", count=200)
    else:
        words = [f"dataset.path={numbered}", *SMALL, "loader.workers=2", *mode.split()]
    before = set(multiprocessing.active_children())
    with dlexp.batches([*words, "loader.batch_size=1", "stall_timeout_s=2"]) as batches:
        remaining = iter(batches)
        next(remaining)
        workers = [psutil.Process(p.pid) for p in set(multiprocessing.active_children()) - before]
        workers[0].suspend()
        with pytest.raises(StallError):
            list(remaining)
    eventually(lambda: all(map(gone, workers)))


def test_a_start_up_says_what_it_waits_for_and_ends(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "SLOW_START_S", 0.5)
    factory = r"dataset\.factory \(tests\.user_code\.never_ready\)"
    with pytest.raises(StallError, match=f"{factory}.* raise startup_timeout_s"):
        dlexp.batches(custom("never_ready", "startup_timeout_s=1"))
    assert "Still waiting for dataset.factory" in caplog.text


@pytest.mark.slow
def test_so_does_that_of_a_run(monkeypatch, capsys):
    monkeypatch.setattr("dlexp.processes.supervisor.SLOW_START_S", 2)
    step = ["step=custom", "step.factory._target_=tests.user_code.never_ready"]
    result = dlexp.run(custom("Squares", *step, "startup_timeout_s=5"), quiet=False)
    assert result.error.startswith("Start-up was still waiting for the step after 5 s")
    assert "Still waiting for " in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["torch", "pipeline", slow("ray")])
def test_nothing_outlives_a_killed_trainer(loader, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    words = custom(
        "Stuck", f"loader={loader}", "loader.workers=1", bad=9, file=Path.cwd() / "stuck"
    )
    code = f"import dlexp\nfor _ in dlexp.batches({words}): pass"
    trainer = psutil.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": temporary})
    try:
        eventually(lambda: os.path.exists("stuck"), 200)
        family = trainer.children(recursive=True)
        folders = [*temporary.iterdir(), *ray_folders(family)]
        # Ray's two agents do no work, and take a minute to give their node up.
        family = [p for p in family if not gone(p) and "Agent" not in " ".join(p.cmdline()[:1])]
    finally:
        trainer.kill()
        trainer.wait()
    assert family and len(folders) == (2 if loader == "ray" else 1)
    eventually(lambda: all(map(gone, family)) and not any(f.exists() for f in folders), 60)


FORKS = """
import os, traceback, dlexp, pytest
from tests.support import checked_ids

def one_pass(batches):
    return [n for batch in batches for n in checked_ids(batch)]

def in_a_fork(check):
    if not (child := os.fork()):
        try:
            check()
            batches.close()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, mode

def works():
    assert one_pass(batches) == list(range(50))

def in_the_middle_of_a_pass():
    with pytest.raises(dlexp.UsageError, match="began before a fork"):
        next(begun)
    if "pipeline" in mode:
        works()
    else:
        with pytest.raises(dlexp.UsageError, match="forked after the loader had started"):
            iter(batches)

for mode in ("loader=torch", *(f"loader=pipeline loader.processes={{n}}" for n in (0, 2))):
    with dlexp.batches([*{words}, *mode.split()]) as batches:
        in_a_fork(works)
        begun = iter(batches)
        ids = checked_ids(next(begun))
        in_a_fork(in_the_middle_of_a_pass)
        assert ids + one_pass(begun) == one_pass(batches) == list(range(50)), mode
"""


@pytest.mark.slow
def test_a_fork_works_or_is_refused_and_leaves_its_parents_workers_alone(numbered):
    words = [f"dataset.path={numbered}", *SMALL, "loader.batch_size=4", "loader.workers=2"]
    python(FORKS.format(words=[*words, "dataset.decoder=pillow"]))


@pytest.mark.slow
def test_labels_that_are_kept_hold_no_file_open_and_a_shortage_is_explained(numbered):
    images = [f"dataset.path={numbered}", *SMALL, "loader.batch_size=1", "loader.workers=1"]
    tensors = custom("Stuck", "loader.batch_size=1", "loader.workers=1", count=400)
    code = f"""
import resource, dlexp
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
with dlexp.batches({images}) as batches:
    assert len([batch["label"] for _ in range(4) for batch in batches]) == 200
for loader in ("loader=torch", "loader=pipeline"):
    try:
        with dlexp.batches([*{tensors}, loader]) as batches:
            print(len(list(batches)), "were kept")
    except dlexp.DlexpError as error:
        print(error)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    of_torch, of_pipeline = done.stdout.splitlines()
    assert "ulimit -n" in of_torch and of_pipeline == "400 were kept", done.stderr
