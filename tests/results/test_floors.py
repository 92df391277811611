"""A floor's verdict, on the real timed loop over a simulated clock and store."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlexp
from dlexp.display.tables import utilization
from dlexp.measure import loop
from dlexp.measure.audit import IdCounter
from dlexp.results.cautions import cautions
from dlexp.results.metrics import points
from dlexp.results.statistics import summarise
from dlexp.studies.explain import _bottleneck, _Inquiry
from tests.results.test_results import STORED, made_up

FLOOR = 0.7


def timed(arrivals):
    """Time steps of 1 s on batches that are ready at these times."""
    now, ids = [0.0], SimpleNamespace(numpy=lambda: np.zeros(1, np.int64))

    def batches():
        for at in arrivals:
            now[0] = max(now[0], at)
            yield {"id": ids}

    def step(batch):
        now[0] += 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "perf_counter", lambda: now[0])
        return loop.timed_pass(batches(), SimpleNamespace(wait=int), step, IdCounter(0), [0])


def result_of(*ranks):
    result, timings = dlexp.load(STORED), [timed(arrivals) for arrivals in ranks]
    epoch = result.epochs[1]
    epoch.ranks = [epoch.ranks[0].model_copy(update={"waits_s": t.waits}) for t in timings]
    epoch.seconds = max(timing.seconds for timing in timings)
    epoch.utilization = np.mean([timing.utilization for timing in timings])
    epoch.stages = {"step": sum(timing.step_s for timing in timings)}
    result.epochs = [epoch]
    result.summary = summarise(result.epochs, result.trials, FLOOR)
    return result


def in_waves(batches, depth, supply):
    """`depth` batches share a store that gives `supply` of them a second, and arrive together."""
    return [min((n // depth + 1) * depth, batches) / supply for n in range(batches)]


@given(st.integers(2, 200), st.integers(1, 64), st.floats(0.05, 3), st.integers(1, 3))
def test_no_read_ahead_makes_a_slow_store_meet_the_floor(batches, depth, supply, ranks):
    summary = result_of(*[in_waves(batches, depth, supply)] * ranks).summary
    assert summary.utilization_low <= min(supply, summary.utilization) + 1e-9
    if supply < FLOOR:
        assert not summary.meets_floor


@pytest.mark.parametrize(("supply", "meets"), [(0.5, False), (0.8, True), (3, True)])
def test_a_long_epoch_decides(supply, meets):
    result = result_of(in_waves(2000, 32, supply))
    assert result.summary.meets_floor is meets
    assert not any("read-ahead" in warning for warning in cautions(result))


def test_ranks_that_take_turns_at_a_slow_store_do_not_meet_the_floor():
    first, second = list(range(100)), [0, *range(101, 200)]  # one store, at half of what both need
    summary = result_of(first, second).summary
    assert summary.utilization > FLOOR and summary.meets_floor is None


def test_a_covered_epoch_is_undecided_wherever_it_is_shown():
    result = result_of(in_waves(32, 32, 0.5))
    assert (result.summary.utilization, result.summary.meets_floor) == (1, None)
    assert "meets_floor" not in {point.key for point in points(result)}
    assert any("too short to tell" in warning for warning in cautions(result))
    shown = "33.3% to 100.0%, not shown to meet the floor of 70%"
    assert utilization(result) == shown
    result.summary.utilization_low, result.summary.meets_floor = None, True  # as 66ca9ff stored it
    assert utilization(result) == shown


@pytest.mark.parametrize(("loader_alone", "bottleneck"), [(50, "storage"), (400, "step")])
def test_explain_times_the_loader_alone_if_read_ahead_may_have_fed_the_step(
    loader_alone, bottleneck
):
    inquiry = SimpleNamespace(
        _whole=result_of(in_waves(32, 32, 0.5)), _alone=lambda stage: made_up(stage, [loader_alone])
    )
    ceilings = {"storage": loader_alone, "decode": 900, "step": 100}
    assert _bottleneck(ceilings, _Inquiry._sustained_utilization(inquiry, ceilings)) == bottleneck


@pytest.mark.slow
def test_synthetic_samples_that_are_too_small_cannot_meet_a_presets_floor():
    words = [
        "dataset=files",
        "dataset.synthetic.size_kb=1",
        "dataset.synthetic.count=2",
        "epochs=1",
    ]
    words += [
        "loader=pipeline",
        "step=cosmoflow_h100",
        "step.floor=0.001",
        "tracking.enabled=false",
    ]
    assert dlexp.run(words).summary.meets_floor is None
    assert dlexp.run([*words, "step.sample_bytes=1000"]).summary.meets_floor is True
