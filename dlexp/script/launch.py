"""Run the user's command with `dlexp.attached` in it, as if dlexp were not in between."""

import os
import resource
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dlexp import attached
from dlexp.errors import UsageError

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


@contextmanager
def launched(
    words: Sequence[str], folder: Path, variables: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start it in this process group, with these files and this terminal."""
    environment = os.environ | dict(variables)
    boot = str(Path(attached.__file__).with_name("boot"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, environment.get("PYTHONPATH")]))
    environment[attached.VARIABLE] = str(folder)
    try:
        script = subprocess.Popen(words, env=environment, close_fds=False)
    except OSError as error:
        raise UsageError(f"Cannot run {words[0]}: {error.strerror}.") from None
    with _passing_on_signals(script):
        yield script


def _start_witness() -> "subprocess.Popen[bytes]":
    """Start a process that dies of any signal to the whole group, and else ends with this one."""
    quiet = subprocess.DEVNULL
    words = ["/bin/sh", "-c", "ulimit -c 0; exec cat"]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)


@contextmanager
def _passing_on_signals(script: "subprocess.Popen[bytes]") -> Iterator[None]:
    """The script gets each signal once. Ctrl-C or a scheduler has already sent it one."""
    witnesses = [_start_witness()]

    def handle(number: int, frame: object) -> None:
        try:
            witnesses[-1].wait(0.1)
        except subprocess.TimeoutExpired:
            script.send_signal(number)
        else:
            witnesses.append(_start_witness())

    numbers = [signal.Signals[name] for name in _PASSED_ON]
    before = {n: signal.signal(n, handle) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for witness in witnesses:
            witness.kill()
            witness.communicate()


def end_unnoticed(script: "subprocess.Popen[bytes]") -> None:
    """Kill the script and all that it started. They are stopped first, so none sees another go."""
    stopped: dict[int, psutil.Process] = {}
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(script.pid)
        while more := [p for p in (root, *root.children(recursive=True)) if p.pid not in stopped]:
            for process in more:
                stopped[process.pid] = process
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
    for process in stopped.values():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    script.wait()


def exit_like(status: int) -> int:
    """Return the script's exit status. If a signal ended it, end this process by the same."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status
