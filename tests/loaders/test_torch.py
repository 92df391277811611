import pytest
import torch

import dlexp
from tests.support import QUICK, SMALL, checked_ids, cli, mounting, whole_epoch


@pytest.mark.slow
@pytest.mark.parametrize("option", ["loader.start_method=spawn", "loader.in_order=false"])
def test_dataloader_options(numbered, option):
    words = [f"dataset.path={numbered}", *SMALL, "loader.workers=2", "loader.batch_size=8"]
    epoch = whole_epoch(*words, "dataset.decoder=turbo", option)
    assert sorted(checked_ids(epoch)) == list(range(50))


def test_pinning_without_a_gpu_is_refused(numbered, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(dlexp.UsageError, match="pin_memory"):
        dlexp.batches([f"dataset.path={numbered}", "loader.pin_memory=true"])


@pytest.mark.slow
def test_a_low_limit_on_open_files(numbered):
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
    words = [f"dataset.path={numbered}", *QUICK]
    assert cli(*words, "loader.workers=16", prefix=limited)[0] == 0
    status, output = cli(*words, "loader.workers=200", prefix=limited)
    assert status == 2
    assert "Lower loader.workers" in output


@pytest.mark.slow
def test_a_small_dev_shm(numbered):
    small = mounting("mount -t tmpfs -o size=16m tmpfs /dev/shm")
    words = [f"dataset.path={numbered}", "epochs=1", "tracking.enabled=false", "loader.workers=2"]
    status, output = cli(*words, prefix=small)
    assert status == 2
    assert "17 MB free. Lower loader.workers" in output
    assert cli(*words, "loader=pipeline", prefix=small)[0] == 0


def test_workers_hand_batches_over_however_long_tmpdir_is(numbered, tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))
    rows = whole_epoch(f"dataset.path={numbered}", *SMALL, "loader.workers=1", "stall_timeout_s=9")
    assert rows["id"].tolist() == list(range(50))
