import time
from types import SimpleNamespace

import pytest
import torch

import dlexp
from dlexp.devices.cpu import HostPort
from dlexp.steps import sleep
from tests.support import QUICK, experiment


def opened(*overrides):
    return experiment(*overrides).step.open(HostPort())


@pytest.mark.parametrize(
    ("name", "batch_size", "ms", "floor"),
    [
        ("unet3d_a100", 7, 636, 0.9),
        ("unet3d_h100", 7, 323, 0.9),
        ("resnet50_a100", 400, 435, 0.9),
        ("resnet50_h100", 400, 224, 0.9),
        ("cosmoflow_a100", 1, 5.51, 0.7),
        ("cosmoflow_h100", 1, 3.5, 0.7),
    ],
)
def test_a_preset_asks_for_its_published_rate_at_any_batch_size(
    monkeypatch, name, batch_size, ms, floor
):
    built, pauses = experiment(f"step={name}"), []
    assert (built.loader.batch_size, built.step.floor) == (batch_size, floor)
    monkeypatch.setattr(sleep, "time", SimpleNamespace(**vars(time) | {"sleep": pauses.append}))
    for rows in (batch_size, 2 * batch_size):
        built.step.open(HostPort())({"id": range(rows)})
    assert pauses == pytest.approx([ms / 1000, 2 * ms / 1000])


def test_utilization_is_held_against_the_floor(numbered):
    words = [f"dataset.path={numbered}", *QUICK, "step=resnet50_h100", "loader.workers=0"]
    result = dlexp.run([*words, "storage.delay_ms=5"])
    assert (result.summary.utilization_floor, result.summary.meets_floor) == (0.9, False)
    assert any("those of the step's workload 0.115 MB" in warning for warning in result.warnings)


def test_a_model_is_really_trained(monkeypatch):
    from torchvision import models

    torch.manual_seed(0)
    model = models.resnet18(num_classes=3)  # a linear head: a final ReLU can zero every gradient
    monkeypatch.setattr(models, "get_model", lambda name, **options: model)
    before = {name: weights.clone() for name, weights in model.named_parameters()}
    step = opened("step=model", "step.classes=3")
    step({"image": torch.rand(2, 3, 32, 32), "label": torch.tensor([-1, 999])})
    assert [name for name, weights in model.named_parameters() if weights.equal(before[name])] == []
    for batch, remedy in (
        ({}, "step=custom"),
        ({"image": torch.ones(1, 3, 9, 9).byte()}, "normalise"),
    ):
        with pytest.raises(dlexp.UsageError, match=remedy):
            step(batch)
    with pytest.raises(dlexp.UsageError, match="Try resnet50"):
        opened("step=model", "step.name=resnet5O")


def test_mistakes_in_a_custom_step_are_named():
    with pytest.raises(dlexp.UsageError, match=r"needs step\.factory\._target_"):
        opened("step=custom")
    with pytest.raises(dlexp.UsageError, match="_partial_"):
        opened("step=custom", "step.factory._target_=tests.fakes.broken")
    step = opened(
        "step=custom", "step.factory._target_=tests.fakes.broken", "step.factory._partial_=true"
    )
    with pytest.raises(dlexp.DlexpError, match="Your step failed: ValueError: no such colour"):
        step({})
