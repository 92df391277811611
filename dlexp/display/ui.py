"""Serve MLflow's UI on loopback, and link to its table of runs."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection

from dlexp.contracts import Tracking
from dlexp.errors import DlexpError, UsageError, describe
from dlexp.processes.groups import end_groups
from dlexp.results.tracking import OFFLINE, connect, database_file, full_uri, table_path
from dlexp.runtime.lifeline import Lifeline
from dlexp.runtime.secrets import redact

_HOST = "127.0.0.1"
_START_S = 120


def command(tracking: Tracking) -> str:
    """Return the command line that opens these runs in MLflow's UI."""
    changed = tracking.model_dump(exclude_defaults=True, exclude={"enabled"})
    words = [f"tracking.{key}={redact(value)}" for key, value in changed.items()]
    return shlex.join(["python", "-m", "dlexp", "ui", *words])


def serve(tracking: Tracking, port: int | None, say: Callable[[str], None]) -> None:
    """Serve the UI until interrupted. A tracking server has its own UI, so only print its link."""
    table = _find_table(tracking)
    if tracking.uri.startswith(("http://", "https://")):
        say(f"MLflow UI: {redact(tracking.uri).rstrip('/')}{table}")
        return
    port = _free_port(port)
    words = [sys.executable, "-m", "mlflow", "server", f"--host={_HOST}", f"--port={port}"]
    # The URI may hold a password, so it must not be on the server's command line.
    variables = OFFLINE | dict(os.environ) | {"MLFLOW_BACKEND_STORE_URI": full_uri(tracking.uri)}
    variables["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # its job runners would take 3 GB
    with tempfile.TemporaryFile("w+") as output, Lifeline() as lifeline:
        server = subprocess.Popen(
            [*words, "--workers=1"],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            lifeline.run_if_killed('kill -s TERM -- "-$1"', str(server.pid))
            if _becomes_ready(server, port):
                say(f"MLflow UI: http://{_HOST}:{port}{table}")
                say("Press Ctrl-C to stop it.")
                server.wait()
            output.seek(0)
            raise DlexpError(f"MLflow's server stopped or did not start:\n{output.read()[-2000:]}")
        finally:
            end_groups([server])


def _find_table(tracking: Tracking) -> str:
    file = database_file(tracking.uri)
    if file and not file.exists():
        raise UsageError(f"There is no {file}. Run dlexp here first, or set tracking.uri.")
    try:
        client = connect(tracking.uri)
        experiment = client.get_experiment_by_name(tracking.experiment)
        if experiment is None:
            names = ", ".join(found.name for found in client.search_experiments())
            raise UsageError(
                f"No experiment '{tracking.experiment}'. Set tracking.experiment to: {names}."
            )
    except Exception as error:
        if isinstance(error, UsageError):
            raise
        raise DlexpError(f"Cannot open {tracking.uri}: {describe(error)}") from None
    return table_path(experiment)


def _free_port(wanted: int | None) -> int:
    """Return the wanted port if it is free. Without one, prefer 5000 and else take any."""
    for port in (5000, 0) if wanted is None else (wanted,):
        with socket.socket() as probe, suppress(OSError, OverflowError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((_HOST, port))
            return int(probe.getsockname()[1])
    raise UsageError(f"Cannot listen on port {wanted}. Choose another with --port.")


def _becomes_ready(server: "subprocess.Popen[bytes]", port: int) -> bool:
    deadline = time.monotonic() + _START_S
    while server.poll() is None and time.monotonic() < deadline:
        connection = HTTPConnection(_HOST, port, timeout=5)
        with suppress(OSError):
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                connection.close()
                return True
        connection.close()
        time.sleep(0.2)
    return False
