"""The pause, on a fake clock whose timer ends 60 to 70 microseconds late."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from dlexp.devices.cpu import HostPort
from dlexp.measure import loop
from dlexp.measure.audit import IdCounter
from dlexp.runtime import host
from dlexp.steps import sleep


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, late=itertools.cycle([70e-6, 60e-6]))
    clock.perf_counter = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + next(clock.late))
    monkeypatch.setattr(sleep, "time", clock)
    monkeypatch.setattr(host, "sleep", clock.sleep)
    for module in (host, loop):
        monkeypatch.setattr(module, "perf_counter", clock.perf_counter)
    return clock


@pytest.mark.parametrize("ms", [0.02, 0.375, 100])
def test_the_pause_averages_its_setting(ms, clock):
    pause, began = sleep.Sleep(ms=ms).open(None), clock.now
    for _ in range(10_000):
        pause({})
    assert (clock.now - began) / 10 == pytest.approx(ms, rel=0.001)


def test_a_wait_for_the_gil_is_neither_refunded_nor_counted_as_work(clock):
    pause = sleep.Sleep(ms=100).open(None)
    clock.late = itertools.cycle([70e-6] * 9 + [0.5])
    batches = ({"id": torch.tensor([n])} for n in range(101))
    timing = loop.timed_pass(batches, HostPort(), pause, IdCounter(0), [0])
    assert (timing.seconds, timing.overrun_s) == pytest.approx((15.1, 5), rel=0.001)
    assert timing.utilization == pytest.approx(10 / 15, rel=0.001)
