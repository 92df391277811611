"""Checks for a process that may start XLA, which the one of pytest must not."""

import threading
from pathlib import Path

import pytest
import torch

import dlexp
from dlexp.contracts import Place
from dlexp.devices.xla import Xla
from dlexp.tally import Tally
from tests.support import checked_ids, numbered_path, write_numbered


def check():
    folder = write_numbered(Path("images"), 50)
    words = [f"dataset.path={folder}", "device=xla", "loader=pipeline", "loader.batch_size=8"]
    words += ["dataset.dtype=uint8", "dataset.resize=64", "dataset.crop=64"]
    for prefetch in (0, 2):
        with dlexp.batches([*words, f"device.prefetch={prefetch}"]) as batches:
            next(iter(batches))  # a pass that is left early
            kept = list(batches)
            assert len(list(batches)) == 7
        assert {(b["image"].device.type, b["id"].device.type) for b in kept} == {("xla", "cpu")}
        ids = [n for batch in kept for n in checked_ids({k: v.cpu() for k, v in batch.items()})]
        assert ids == list(range(50))
        assert threading.active_count() == 1

    numbered_path(folder, 20).write_bytes(b"")
    for prefetch in (0, 2):
        with dlexp.batches([*words, f"device.prefetch={prefetch}"]) as batches:
            seen = []
            with pytest.raises(dlexp.SampleError, match=r"020\.jpg"):
                seen.extend(len(batch["id"]) for batch in batches)
        assert seen == [8, 8]
    check_waiting()


def check_waiting():
    """XLA counts an execution when it has ended."""
    from torch_xla.debug import metrics

    def executions():
        return (metrics.metric_data("ExecuteTime") or [0])[0]

    port, before = Xla().open(Place()), executions()
    batches = ({"id": torch.tensor([n]), "x": torch.ones(1500, 1500)} for n in range(2))
    for number, batch in enumerate(port.feed(batches, Tally())):
        assert executions() == before + 2 * number + 1  # the probe of its arrival
        product = batch["x"] @ batch["x"]
        port.end_step()
        assert executions() == before + 2 * number + 2
    assert product.cpu()[0, 0] == 1500
