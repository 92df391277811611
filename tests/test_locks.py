"""A wait for a lock lasts as long as its holder makes progress, and no longer."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

from dlexp.errors import StallError
from dlexp.runtime import heartbeat, locks
from tests.support import eventually


def take(limit_s):
    with locks.limited_to(limit_s), locks.held(Path("a.lock"), "the data"):
        return "taken"


def test_a_holder_that_makes_progress_is_waited_for(monkeypatch, caplog):
    monkeypatch.setattr(locks, "_SAY_AFTER_S", 1)
    with ThreadPoolExecutor(1) as pool:
        with FileLock("a.lock"):
            waiter = pool.submit(take, 1)
            for count in range(40):  # as a holder in another process reports it
                Path("a.lock.progress").write_text(f"process 7 on node3\n{count}")
                time.sleep(0.05)
        assert waiter.result() == "taken"
    assert "Waiting for process 7 on node3, which is working on the data." in caplog.text
    assert not Path("a.lock.progress").exists()


def test_a_holder_that_stands_still_is_named():
    Path("a.lock.progress").write_text("process 7 on node3\n1")
    with FileLock("a.lock"), pytest.raises(StallError, match=r"process 7 on node3.* of the data"):
        take(0.5)


def test_a_holder_reports_its_heartbeat_and_only_that():
    report = Path("a.lock.progress")
    with locks.held(Path("a.lock"), "the data"):
        first = eventually(lambda: report.exists() and report.read_text())
        time.sleep(0.3)
        assert report.read_text() == first
        heartbeat.beat()
        eventually(lambda: report.read_text() != first)


def test_computing_beats_and_sleeping_does_not():
    with heartbeat.while_computing():
        before = heartbeat.count()
        threading.Event().wait(0.6)
        assert heartbeat.count() == before
        eventually(lambda: sum(range(10**6)) and heartbeat.count() != before)
