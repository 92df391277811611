import pytest

import dlexp
from tests.support import QUICK

pytestmark = pytest.mark.alone


def test_needs_follow_from_the_step_and_the_cost_of_a_sample(numbered):
    words = [f"dataset.path={numbered}", *QUICK, "step=sleep", "step.ms=20", "storage.delay_ms=20"]
    result = dlexp.size([*words, "size.accelerators=64", "size.trial_s=0.4", "size.budget_s=0.1"])
    sizing = dlexp.load(result.folder).sizing
    demand = sizing.samples_per_s.value
    assert demand == pytest.approx(64 * 8 / 0.020, rel=0.2)
    assert sizing.requests_per_s.value == pytest.approx(demand, rel=0.1)
    size = sum(file.stat().st_size for file in numbered.rglob("*.jpg")) / 50
    assert sizing.bytes_per_s.value == pytest.approx(demand * size, rel=0.1)
    assert sizing.reads_in_flight.value == pytest.approx(demand * 0.020, rel=0.3)
    assert sizing.cores.low < sizing.cores.value < sizing.cores.high and sizing.cores.extrapolated
    assert sizing.per_node.cores.value == pytest.approx(sizing.cores.value / 8)
    assert sizing.limit == "loader settings"
    assert "loader=pipeline" in sizing.best.overrides


def test_without_a_step_there_is_no_demand(numbered):
    with pytest.raises(dlexp.UsageError, match=r"step=sleep step\.ms="):
        dlexp.size([f"dataset.path={numbered}", *QUICK])


def test_tune_counts_accelerators_for_any_step_and_names_the_limit(numbered):
    words = [f"dataset.path={numbered}", *QUICK, "step=sleep", "step.ms=5", "storage.delay_ms=20"]
    tuning = dlexp.tune([*words, "tune.accelerators=true", "tune.trial_s=0.4"]).tuning
    assert tuning.accelerators == 0 and tuning.limit.startswith("the storage")
