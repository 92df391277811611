import itertools
from types import SimpleNamespace

import pytest

from dlexp.steps import sleep


@pytest.mark.parametrize("ms", [0.02, 0.375, 100])
def test_the_pause_averages_its_setting_on_a_clock_that_oversleeps(ms, monkeypatch):
    late = itertools.cycle([70e-6, 60e-6, 2e-3])
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + next(late))
    monkeypatch.setattr(sleep, "time", clock)
    pause = sleep.Sleep(ms=ms).open(None)
    for _ in range(10_000):
        pause({})
    assert clock.now / 10 == pytest.approx(ms, rel=0.02)
