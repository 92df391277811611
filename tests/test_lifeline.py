"""A killed process takes its helpers and its temporary folder with it."""

import os
import subprocess
import sys
import threading
from pathlib import Path

from dlexp.runtime.lifeline import Lifeline, when_cut
from tests.support import eventually

OWNER = """
import os, sys
from dlexp.runtime.lifeline import Lifeline
closed, open_ = Lifeline(), Lifeline()
closed.run_if_killed('touch "$1"', os.path.abspath("closed"))
open_.run_if_killed('touch "$1"', os.path.abspath("open; one"))
closed.close()
if os.fork():
    os.kill(os.getpid(), 9)
sys.stdin.read()
"""


def test_a_janitor_acts_after_a_kill_even_while_a_fork_lives_on():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE):
        eventually(Path("open; one").exists)
    assert not Path("closed").exists()


def test_a_child_acts_when_the_lifeline_ends():
    cut = threading.Event()
    with Lifeline() as lifeline:
        when_cut(read_end := os.dup(lifeline.read_end), cut.set)
        assert not cut.wait(0.05)
    assert cut.wait(30)
    os.close(read_end)
