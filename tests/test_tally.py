import os
import subprocess
import sys
import time

import pytest

from dlexp.tally import Tally
from tests.user_code import augment


@pytest.fixture
def crowded_cpu():
    """This thread shares one CPU with three processes that never sleep."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    code = "print(flush=True)\nwhile True: pass"
    rivals = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "abc"]
    for rival in rivals:
        rival.stdout.readline()
    yield
    os.sched_setaffinity(0, allowed)
    for rival in rivals:
        rival.kill()
        rival.communicate()


def test_long_and_short_laps_read_one_clock():
    tally, before = Tally(), time.thread_time()
    tally.start()
    for seconds in (0.01, 0, 0, 0.01, 0.01):
        augment(seconds)
        tally.lap("decode")
    assert 0.03 <= tally.cpu_seconds["decode"] <= time.thread_time() - before


@pytest.mark.alone
@pytest.mark.parametrize("pause", [0, 0.05])
def test_the_queue_for_a_cpu_is_not_blocked_time(crowded_cpu, pause):
    with (tally := Tally()).own_code("dataset"):
        augment(0.2)
        time.sleep(pause)
    off_cpu = tally.seconds["dataset"] - tally.cpu_seconds["dataset"]
    assert off_cpu > 0.4
    assert 0.5 * pause <= tally.blocked_seconds["dataset"] < off_cpu / 2
