import threading
import time

import pytest
import torch

import dlexp
from dlexp.devices.cuda import Cuda
from dlexp.tally import Tally
from tests.devices.stand_ins import LateCuda
from tests.support import QUICK, checked_ids, eventually, on_gpu, whole_epoch

POOLED = ["dataset.dtype=uint8", "dataset.resize=64", "dataset.crop=64", "loader.batch_size=8"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_no_buffer_is_reused_before_its_copy_ends(monkeypatch, numbered, prefetch):
    cuda = LateCuda(monkeypatch)
    words = [f"dataset.path={numbered}", *POOLED, "loader=pipeline", f"device.prefetch={prefetch}"]
    with dlexp.batches([*words, "device=cuda"]) as batches:
        for _ in range(3):
            assert [n for batch in batches for n in checked_ids(batch)] == list(range(50))
    assert cuda.guarded == [cuda.trainer] * (3 * 7 * 2) and cuda.pinned_buffers


def test_copies_run_during_the_step_but_only_so_far_ahead(monkeypatch):
    cuda, tally = LateCuda(monkeypatch), Tally()

    def batches():
        yield from ({"id": torch.tensor([n]), "x": torch.tensor([n])} for n in range(5))
        raise dlexp.SampleError("the sixth")

    port = Cuda(prefetch=2).open()
    fed = port.feed(batches(), tally)
    next(fed)
    eventually(lambda: cuda.copied == 3)
    time.sleep(0.05)
    assert cuda.copied == 3
    assert [next(fed)["x"].item() for _ in range(4)] == [1, 2, 3, 4]
    with pytest.raises(dlexp.SampleError, match="the sixth"):
        next(fed)
    assert tally.seconds["transfer"] == pytest.approx(5 * 0.001)  # its events enclose each copy
    next(fed := port.feed(batches(), tally))
    fed.close()
    assert "dlexp-transfer" not in [thread.name for thread in threading.enumerate()]


@on_gpu
@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_batches_reach_a_busy_gpu_intact(numbered, loader):
    words = [f"dataset.path={numbered}", *POOLED, f"loader={loader}", "device=cuda"]
    with dlexp.batches(words) as batches:
        found = []
        for batch in batches:
            torch.cuda._sleep(50_000_000)  # so the clone runs long after the batch was dropped
            found.append({name: column.clone() for name, column in batch.items()})
    assert all(batch["image"].is_cuda and not batch["id"].is_cuda for batch in found)
    ids = [n for batch in found for n in checked_ids({k: v.cpu() for k, v in batch.items()})]
    assert ids == list(range(50))


@on_gpu
def test_images_are_normalised_and_trained_on_the_gpu(numbered):
    words = [f"dataset.path={numbered}", "loader=pipeline", "dataset.decoder=pillow"]
    there = whole_epoch(*words, "device=cuda", "dataset.normalise=device")["image"]
    torch.testing.assert_close(there.cpu(), whole_epoch(*words)["image"])
    floats = ["dataset.dtype=float32", "dataset.resize=64", "dataset.crop=64"]
    result = dlexp.run([*words, *QUICK, *floats, "device=auto", "ranks=1", "step=model"])
    assert (result.error, result.ran["device"]) == (None, "cuda")
    assert result.epochs[0].stages["transfer"] > 0 < result.summary.utilization


@on_gpu
def test_watch_does_not_count_a_wait_that_the_gpu_works_through():
    torch.zeros(1, device="cuda")
    loader = dlexp.watch(map(time.sleep, [0.01] * 10), quiet=True)
    for _ in loader:
        torch.cuda._sleep(100_000_000)
    assert loader.passes[0].clock == "GPU" and loader.passes[0].wait_share < 0.05
