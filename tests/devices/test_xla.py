"""On real torch_xla, with its CPU runtime."""

from importlib.util import find_spec

import pytest

import dlexp
from dlexp.devices.xla import Xla
from tests.support import QUICK, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torch_xla"), reason="no torch_xla"),
]


@pytest.fixture(autouse=True)
def _cpu_runtime(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")


def test_values_errors_and_waiting_on_one_device():
    python("from tests.devices.in_xla import check; check()")


def test_a_rank_for_each_of_four_devices(numbered, monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "4")
    words = [f"dataset.path={numbered}", *QUICK, "loader.workers=1", "dataset.dtype=float32"]
    result = dlexp.run([*words, "device=xla", "dataset.normalise=device"])
    assert result.error is None
    assert [(rank.device, rank.samples) for rank in result.epochs[0].ranks] == [
        ("xla:0", 13),
        ("xla:1", 13),
        ("xla:2", 12),
        ("xla:3", 12),
    ]
    assert result.ran["xla_runtime"] == "CPU" and result.epochs[0].stages["transfer"] is None
    assert any("do not describe a TPU" in warning for warning in result.warnings)


@pytest.mark.parametrize(("name", "value"), [("CPU_NUM_DEVICES", "0"), ("PJRT_DEVICE", "GPU")])
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(dlexp.UsageError, match=f"{name}={value}"):
        Xla().count()
