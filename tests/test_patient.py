"""Work that moves, and a job that was suspended, are not stalls."""

import time

import pytest

from dlexp.errors import StallError
from dlexp.processes import supervisor
from dlexp.runtime import heartbeat
from dlexp.runtime.watchdog import Wait, Watchdog
from dlexp.storage import retries
from dlexp.storage.faults import Silent


class Clock:
    """Stands in for the `time` module of a job whose clock jumps, as it does over a suspension."""

    def __init__(self):
        self.jumped = 0

    def monotonic(self):
        return time.monotonic() + self.jumped

    def sleep(self, seconds):
        self.jumped += seconds


def work(link, seconds, beats):
    if link:
        link.begin("listing", waits_for="the store")
    for _ in range(round(seconds / 0.05)):
        time.sleep(0.05)
        if beats:
            heartbeat.beat()
    return "done"


def test_the_watchdog_follows_the_heartbeat():
    watchdog = Watchdog()
    try:
        with watchdog.guard(Wait("the store", 0.5)):
            work(None, 1.2, beats=True)
        with pytest.raises(StallError), watchdog.guard(Wait("the store", 0.5)):
            work(None, 30, beats=False)
    finally:
        watchdog.stop()


@pytest.mark.slow
def test_so_does_the_supervisor(monkeypatch):
    monkeypatch.setattr(supervisor, "_GRACE_S", 0)
    watching = supervisor.Supervisor(lambda *shown: None, lambda: None, stall_timeout_s=1)
    assert watching.call(work, 2, True) == "done"
    with pytest.raises(StallError, match="the store"):
        watching.call(work, 30, False)


@pytest.mark.slow
def test_the_supervisor_leaves_out_a_suspension(monkeypatch):
    monkeypatch.setattr(supervisor, "time", clock := Clock())
    watching = supervisor.Supervisor(
        lambda *shown: clock.sleep(3600), lambda: None, stall_timeout_s=60
    )
    assert watching.call(work, 0.5, False) == "done"
    assert clock.jumped


@pytest.mark.parametrize(("first_attempt_s", "attempts"), [(30, 1), (3600, 2)])
def test_a_socket_that_timed_out_in_a_suspension_is_tried_again(
    monkeypatch, first_attempt_s, attempts
):
    monkeypatch.setattr(retries, "time", clock := Clock())
    durations = [first_attempt_s, 30, 30]

    def request():
        clock.sleep(durations.pop(0))
        raise Silent("it stopped answering")

    with pytest.raises(StallError):
        retries.call_with_retries(retries.RetryPolicy(8, 30, 30), "read", "", request)
    assert len(durations) == 3 - attempts
