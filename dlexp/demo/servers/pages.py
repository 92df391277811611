"""An emulator of the page API of Alluxio 3xx, with its quirks, that serves a local folder.

It is written from Alluxio's source, and has not been compared with a running worker.
"""

import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from dlexp.storage.alluxio.ring import Ring, Worker, file_id
from dlexp.storage.paths import Address


class PageCluster:
    """A cluster of emulated workers, which run as threads of this process.

    As in Alluxio, a load caches each file only on the worker that the hash ring assigns to it.
    """

    def __init__(self, folder: Path, ufs_root: str, page_bytes: int = 2**20) -> None:
        self.folder = folder
        self.ufs_root = ufs_root
        self.page_bytes = page_bytes
        self.workers: list[PageWorker] = []
        self.load_pause_s = 0.0
        """The seconds that a load sleeps for each file, so that tests can slow it down."""
        self._loads: dict[Path, dict[str, Any]] = {}

    def add_worker(self, host: str, port: int = 0, identifier: bytes = b"") -> "PageWorker":
        self.workers.append(PageWorker(self, host, port, identifier))
        return self.workers[-1]

    def ring(self) -> Ring:
        return Ring([worker.identity for worker in self.workers], 5)

    def locate(self, path: str) -> Path:
        """Return the local file for a path in Alluxio's namespace or a URI in the under-store."""
        inside = path.removeprefix(self.ufs_root)
        if ".." in inside.split("/") or not (found := self.folder / inside.lstrip("/")).exists():
            raise FileNotFoundError(path)
        return found

    def entry(self, file: Path) -> dict[str, Any]:
        """Return the file's metadata, as `/v1/info` and `/v1/files` report it."""
        path, info = "/" + "/".join(file.relative_to(self.folder).parts), file.stat()
        return {
            "mType": "directory" if file.is_dir() else "file",
            "mName": path.rpartition("/")[2],
            "mPath": path,
            "mUfsPath": self.ufs_root + path,
            "mLength": 0 if file.is_dir() else info.st_size,
            "mLastModificationTimeMs": int(info.st_mtime * 1000),
        }

    def load(self, folder: Path, operation: str) -> dict[str, Any]:
        """Answer `/v1/load`, whose operation is "submit", "progress" or "stop"."""
        if operation == "progress":
            job = self._loads[folder]
            return {"jobState": job["state"], "message": f"Inodes Processed: {job['files']}"}
        if operation == "stop":
            self._loads[folder]["state"] = "STOPPED"
        elif operation != "submit" or self._loads.get(folder, {}).get("state") == "RUNNING":
            raise ValueError(operation)
        else:
            job = self._loads[folder] = {"state": "RUNNING", "files": 0}
            threading.Thread(target=self._fill, args=(folder, job), daemon=True).start()
        return {"success": True}

    def _fill(self, folder: Path, job: dict[str, Any]) -> None:
        ring, workers = self.ring(), {worker.identity.address: worker for worker in self.workers}
        try:
            for file in filter(Path.is_file, [folder, *folder.rglob("*")]):
                time.sleep(self.load_pause_s)
                if job["state"] != "RUNNING":
                    return
                uri = self.entry(file)["mUfsPath"]
                workers[ring.holder(uri)].cached[file_id(uri)] = file
                job["files"] += 1
            job["state"] = "SUCCEEDED"
        except OSError:
            job["state"] = "FAILED"


class PageWorker(ThreadingHTTPServer):
    """One emulated worker, which starts serving at once. `cached` maps file ids to its files."""

    request_queue_size = 1024

    def __init__(self, cluster: PageCluster, host: str, port: int, identifier: bytes) -> None:
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.bind((host, port))  # HTTPServer's own bind would look up the host's name in DNS
        self.server_activate()
        address = Address("http", host, self.socket.getsockname()[1])
        self.cluster = cluster
        self.identity = Worker(address, identifier) if identifier else Worker.static(address)
        self.cached: dict[str, Path] = {}
        self.connections: list[socket.socket] = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def reply(self, route: str, query: dict[str, str]) -> bytes:
        """Return the body for a request. An exception closes the connection without a reply."""
        cluster = self.cluster
        path = query.get("path", "").replace("%2F", "/").replace("%3A", ":").replace("%3F", "?")
        match route.split("/")[1:]:
            case ["v1", "file", name, "page", number]:
                with self.cached[name].open("rb") as file:
                    offset = int(query.get("offset", 0))
                    room = cluster.page_bytes - offset
                    file.seek(int(number) * cluster.page_bytes + offset)
                    if room > 0 and (data := file.read(min(int(query.get("length", room)), room))):
                        return data
            case ["v1", "files"]:
                found = cluster.locate(path)
                files = sorted(found.iterdir()) if found.is_dir() else [found]
                return json.dumps([cluster.entry(file) for file in files]).encode()
            case ["v1", "info"]:
                return json.dumps([cluster.entry(cluster.locate(path))]).encode()
            case ["v1", "load"]:
                return json.dumps(cluster.load(cluster.locate(path), query["opType"])).encode()
        raise KeyError(route)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: PageWorker

    def handle(self) -> None:
        self.server.connections.append(self.connection)
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        route, _, query = self.path.partition("?")
        try:
            pairs = (pair.partition("=")[::2] for pair in query.split("&"))
            body = self.server.reply(route, dict(pairs))
        except (OSError, KeyError, ValueError):
            self.close_connection = True  # the real API has no error status either
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
