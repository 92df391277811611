"""Start the emulators of S3, GCS and Alluxio's page API.

Each runs in a process of its own, which executes this module as a program.
"""

import json
import logging
import socketserver
import sys
import threading
from importlib.metadata import version
from pathlib import Path

from dlexp.demo.servers.daemon import HOST, Daemon, free_ports
from dlexp.demo.servers.pool import ROOT, Server, Servers
from dlexp.demo.servers.real import s3_settings
from dlexp.errors import require
from dlexp.results.schema import LocalServer
from dlexp.storage.gcs import Gcs
from dlexp.storage.posix import Posix
from dlexp.storage.s3 import S3

_READY = "ready"


def _start(servers: Servers, name: str, *arguments: object) -> tuple[Daemon, int]:
    daemon, (port,) = servers.daemon(name), free_ports(1)
    daemon.start_python(__name__, json.dumps([name, port, *arguments]))
    daemon.wait((daemon.folder / _READY).exists, servers.check_interrupt)
    return daemon, port


def moto(servers: Servers) -> Server:
    require("s3", "moto", "flask", "flask_cors")
    daemon, port = _start(servers, "moto")
    about = LocalServer(name="moto", version=version("moto"), emulated=True)
    settings = s3_settings(port, "unchecked")
    return Server(about, settings, S3.model_validate({"root": ROOT, **settings}), daemon, True)


def gcs_emulator(servers: Servers) -> Server:
    require("gcs", "gcp_storage_emulator")
    daemon, port = _start(servers, name := "gcp-storage-emulator")
    about = LocalServer(name=name, version=version(name), emulated=True)
    settings = {"endpoint": f"http://{HOST}:{port}", "token": "anon"}
    return Server(about, settings, Gcs.model_validate({"root": ROOT, **settings}), daemon, True)


def page_emulator(servers: Servers, page_bytes: int = 2**20) -> Server:
    daemon, port = _start(servers, name := "Alluxio page emulator", page_bytes)
    about = LocalServer(name=name, version=version("dlexp"), emulated=True)
    backing = Posix(root=str(daemon.folder / "data" / ROOT))
    return Server(about, {"hosts": [f"{HOST}:{port}"]}, backing, daemon)


def _serve(name: str, port: int, *arguments: int) -> None:
    """Run the named emulator in this process for ever. A marker file says when it is ready."""
    # With the default backlog of 5, further readers would wait seconds to connect.
    socketserver.TCPServer.request_queue_size = 1024
    logging.disable(logging.INFO)
    if name == "moto":
        from moto.s3.models import s3_backends
        from moto.server import ThreadedMotoServer

        s3_backends["123456789012"]["aws"].create_bucket(ROOT, "us-east-1")
        ThreadedMotoServer(HOST, port, verbose=False).start()
    elif name == "gcp-storage-emulator":
        from gcp_storage_emulator.server import create_server
        from gcp_storage_emulator.storage import Storage

        # The emulator would otherwise save its whole index on each write.
        Storage._write_config_to_file = lambda self: None
        create_server(HOST, port, in_memory=True, default_bucket=ROOT).start()
    else:
        from dlexp.demo.servers.pages import PageCluster

        Path("data", ROOT).mkdir(parents=True)
        PageCluster(Path("data"), "s3://emulated", *arguments).add_worker(HOST, port)
    Path(_READY).touch()
    threading.Event().wait()


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
