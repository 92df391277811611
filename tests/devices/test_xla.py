"""On real torch_xla, with its CPU runtime."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest

import dlexp
from dlexp.contracts import Place
from dlexp.devices.xla import Xla, _join_tpu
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


@pytest.mark.parametrize(
    ("place", "hosts", "outcome"),
    [
        (Place(0, 1, 0, 1), 2, "alone"),
        (Place(1, 2, 0, 1), 2, "alone"),
        (Place(5, 8, 1, 4), 2, "1 of 4"),
        (Place(1, 4, 1, 4), 2, "set WORLD_SIZE=2"),
        (Place(1, 2, 1, 2), 1, "1 rank or 4"),
    ],
)
def test_how_a_rank_joins_a_tpu_slice(place, hosts, outcome):
    said = []
    pjrt = SimpleNamespace(  # a stand-in for torch_xla's, on hosts of four chips
        initialize_singleprocess=lambda: said.append("alone"),
        initialize_multiprocess=lambda rank, count: said.append(f"{rank} of {count}"),
    )
    tpu = SimpleNamespace(num_tpu_workers=lambda: hosts)
    try:
        _join_tpu(SimpleNamespace(pjrt=pjrt, tpu=tpu), place, 4)
    except dlexp.UsageError as error:
        said.append(str(error))
    assert len(said) == 1 and outcome in said[0]
