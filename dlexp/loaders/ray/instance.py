"""Start a private Ray that contacts nobody, or join one."""

import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dlexp import forking
from dlexp.errors import DlexpError, describe

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Read at import. Without it Ray finds its own address by routing toward a public DNS server.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SHORT_PATH = 35  # Ray adds 70 characters for a socket, whose path may have 103


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


class Instance:
    """`kind` is `private`, `cluster`, or `yours` if the program has already started Ray."""

    def __init__(self, address: str | None, cpus: int) -> None:
        self._folder: str | None = None
        self._until_closed = ExitStack()
        forking.claim("ray")
        with _environment(_QUIET if address else _QUIET | _LOOPBACK):
            import ray

            if ray.is_initialized():
                self.kind = "yours"
                return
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
        self._folder = tempfile.mkdtemp(prefix="ray", dir=None if short else "/tmp")
        # Unless this file is in its home, Ray asks the clouds' metadata addresses where it is.
        home = Path(self._folder, "home")
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        # Idle workers stay: a new one would import torch on the clock.
        options["_system_config"] = {"kill_idle_workers_interval_ms": 0}
        # Workers get the real home back, with its credentials, and find the user's modules.
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        theirs = {"HOME": str(home), "DLEXP_HOME": str(Path.home()), "PYTHONPATH": paths}
        # Ray would make a token itself, keep it in that home, and print a line about it.
        if "RAY_AUTH_TOKEN_PATH" not in os.environ:
            token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
            self._until_closed.enter_context(_environment({"RAY_AUTH_TOKEN": token}))
        with _environment(theirs):
            ray.init(
                "local", num_cpus=cpus, include_dashboard=False, _temp_dir=self._folder, **options
            )

    def close(self) -> None:
        if self.kind != "yours":
            import ray

            ray.shutdown()
            self.kind = "yours"
        self._until_closed.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def restore_home() -> None:
    """In a worker of a private instance."""
    if home := os.environ.get("DLEXP_HOME"):
        os.environ["HOME"] = home
