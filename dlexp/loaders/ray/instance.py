"""Start a private Ray instance that makes no outside connection, or join a running one."""

import logging
import os
import resource
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dlexp.errors import DlexpError, describe
from dlexp.runtime import forking
from dlexp.runtime.scratch import Scratch

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Read at import. Without it Ray finds its own address by routing toward a public DNS server.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray's client keeps the first
_SHORT_PATH = 35  # Ray adds 70 characters for a socket, whose path may have 103


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        _set_all(before)


def _set_all(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _given_back() -> Iterator[None]:
    """Undo the changes that importing and starting Ray make, and that `ray.shutdown` leaves."""
    excepthook, on_sigterm = sys.excepthook, signal.getsignal(signal.SIGTERM)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    variables = {name: os.environ.get(name) for name in ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")}
    yield
    sys.excepthook = excepthook
    resource.setrlimit(resource.RLIMIT_NOFILE, files)
    _set_all(variables)
    if on_sigterm is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)


class Instance:
    """A running Ray. Its `kind` is `private`, `cluster`, or `yours` if the program started it."""

    def __init__(self, address: str | None, cpus: int) -> None:
        self._owner = os.getpid()
        self._until_closed = ExitStack()
        forking.claim("ray")
        with _environment({} if address else _LOOPBACK):
            if "ray" in sys.modules and sys.modules["ray"].is_initialized():
                self.kind = "yours"
                return
            self._until_closed.enter_context(_given_back())
            self._until_closed.enter_context(_environment(_QUIET))  # Ray Data asks at each epoch
            import ray

            self.kind = "cluster" if address else "private"
            options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            try:
                if address:
                    ray.init(address, **options)
                else:
                    self._start(cpus, options)
            except Exception as error:
                self.close()
                what = f"join Ray at loader.address={address}" if address else "start Ray"
                raise DlexpError(f"Cannot {what}: {describe(error)}") from None

    def _start(self, cpus: int, options: dict[str, Any]) -> None:
        import ray

        short = len(tempfile.gettempdir()) + 12 <= _SHORT_PATH
        folder = self._until_closed.enter_context(Scratch("ray", None if short else "/tmp")).path
        # Unless this file is in its home, Ray asks the clouds' metadata addresses where it is.
        home = folder / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        # Idle workers stay: a new one would import torch on the clock.
        options["_system_config"] = {"kill_idle_workers_interval_ms": 0}
        # Workers get the real home back, with its credentials, and find the user's modules.
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        theirs = {"HOME": str(home), "DLEXP_HOME": str(Path.home()), "PYTHONPATH": paths}
        # Ray would make a token itself, keep it in that home, and print a line about it.
        if "RAY_AUTH_TOKEN_PATH" not in os.environ:
            token = os.environ.get("RAY_AUTH_TOKEN") or _TOKEN
            self._until_closed.enter_context(_environment({"RAY_AUTH_TOKEN": token}))
        with _environment(theirs):
            ray.init(
                "local", num_cpus=cpus, include_dashboard=False, _temp_dir=str(folder), **options
            )

    def close(self, stragglers: bool = False) -> None:
        """Shut Ray down, unless the program started it.

        With `stragglers`, threads may still call Ray, so its automatic restart is turned off.
        """
        if os.getpid() != self._owner:
            return
        if self.kind != "yours":
            import ray

            if stragglers:
                sys.modules["ray._private.auto_init_hook"].enable_auto_connect = False  # type: ignore[attr-defined]
            ray.shutdown()
            self.kind = "yours"
        self._until_closed.close()


def restore_home() -> None:
    """Give a worker of a private Ray instance the user's home folder back."""
    if home := os.environ.get("DLEXP_HOME"):
        os.environ["HOME"] = home
