"""Find server programs, and run them on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from dlexp.demo.servers import reaper
from dlexp.errors import DlexpError
from dlexp.runtime.lifeline import Lifeline
from dlexp.storage.faults import Fault
from dlexp.storage.http import Http
from dlexp.storage.paths import Address
from dlexp.storage.retries import RetryPolicy

HOST = "127.0.0.1"
_START_S = 180
# Variables with these prefixes are meant for the user's real servers, so local ones do not get
# them.
_FOREIGN = ("MINIO_", "ETCD_", "ALLUXIO_", "AWS_")


def services_dir() -> Path:
    """Return the folder into which `make services` installs the servers."""
    return Path(os.environ.get("DLEXP_SERVICES_DIR") or Path(__file__).parents[3] / ".services")


def program(name: str) -> str | None:
    """Return a program's absolute path, from the services folder or else PATH, or None."""
    found = shutil.which(name, path=services_dir() / "env/bin") or shutil.which(name)
    return found and os.path.abspath(found)


def free_ports(count: int) -> list[int]:
    """Return `count` different ports that are free on loopback at this moment."""
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def status(url: str) -> int | None:
    """Return the HTTP status of a GET of the URL, or None if nothing answers."""
    with suppress(Fault), Http(RetryPolicy(0, 5, 5)).request(Address.parse(url), "") as reply:
        return reply.status
    return None


def fetch(url: str) -> Any:
    """Return the JSON that a GET of the URL gives, or None if the request fails."""
    with suppress(Fault):
        return Http(RetryPolicy(0, 5, 5)).json(Address.parse(url), "")
    return None


class Daemon:
    """A server process with a scratch folder, both of which go when this process ends."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(tempfile.mkdtemp(prefix="dlexp-server-")).resolve()
        self._reaper: subprocess.Popen[bytes] | None = None
        self.process: psutil.Process | None = None

    def start(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)}
        self._lifeline = Lifeline()
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self.folder, *map(str, command)],
            stdin=self._lifeline.read_end,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**inherited, "AWS_EC2_METADATA_DISABLED": "true", **(env or {})},
            start_new_session=True,  # Ctrl-C must not stop a server before its clients
        )
        assert self._reaper.stdout is not None
        with self._reaper.stdout as said:
            if not (pid := said.readline()):
                raise DlexpError(f"Cannot start {self.name} from {command[0]}.")
        self.process = psutil.Process(int(pid))

    def start_python(self, module: str, *arguments: object) -> None:
        """Start `python -m module`, with this process's import path."""
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self.start([sys.executable, "-m", module, *arguments], {"PYTHONPATH": path})

    def failure(self, what: str) -> DlexpError:
        """Return an error that says `what` happened to the server, with the end of its log."""
        lines = (self.folder / reaper.LOG).read_text(errors="replace").strip().splitlines()
        last = "\n".join(line[:300] for line in lines if not line.startswith("\tat "))[-1500:]
        return DlexpError(f"The local {self.name} {what}. Its log ends:\n{last}")

    def check_alive(self) -> None:
        if self.process is None or self.process.status() == psutil.STATUS_ZOMBIE:
            raise self.failure("has ended")

    def wait(
        self, ready: Callable[[], object], check: Callable[[], None], *others: "Daemon"
    ) -> None:
        """Poll until `ready` returns true.

        Raise on a timeout, or if this or another daemon dies.
        """
        deadline = time.monotonic() + _START_S
        while not ready():
            check()
            for daemon in (self, *others):
                daemon.check_alive()
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {_START_S} s")
            time.sleep(0.1)

    def stop(self) -> None:
        if self._reaper is None:
            shutil.rmtree(self.folder, ignore_errors=True)
        elif self._reaper.returncode is None:
            self._lifeline.close()
            self._reaper.wait()
