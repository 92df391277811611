"""Every storage and client, each as overrides that reach a server and a way to put files there."""

import shlex
import uuid
from dataclasses import dataclass

import pytest

from dlexp.demo.servers import emulated, real
from dlexp.demo.servers.pages import PageCluster
from dlexp.demo.servers.pool import ROOT
from dlexp.storage.posix import Posix
from tests.storage.stand_ins import WorkerS3
from tests.support import experiment, keys_of, needs, open_store, upload

CLIENTS = ("obstore", "s3fs", "boto3")
TARGETS = (
    *("posix", "fsspec-file", "fsspec-s3", *(f"s3-{client}" for client in CLIENTS), "s3-moto"),
    *("gcs", "alluxio_pages", "alluxio_s3-3xx"),
    *(*(f"alluxio_s3-{client}" for client in CLIENTS), "alluxio_fuse"),
)
QUICK_TARGETS = ("posix", "fsspec-file", "alluxio_pages")
_UPLOADED = {}


@dataclass
class Target:
    name: str
    overrides: list
    backing: object

    def put(self, folder):
        """The path of a copy of the folder, made once for each place that backs a storage."""
        key = (self.backing.listing_options(), folder)
        if key not in _UPLOADED:
            path = f"dlexp-test-{uuid.uuid4().hex[:8]}"
            upload(folder, self.backing.open(path))
            _UPLOADED[key] = path
        return _UPLOADED[key]

    def open(self, path, *more):
        store = open_store(*self.overrides, *more, path=path)
        store.preload()
        return store


def two_workers(folder, page_bytes=2**20, identifiers=(b"", b"")):
    (folder / ROOT).mkdir()
    cluster = PageCluster(folder, "s3://ref", page_bytes)
    for host, identifier in zip(("127.0.0.1", "127.0.0.2"), identifiers, strict=True):
        try:
            cluster.add_worker(host, identifier=identifier)
        except OSError:
            pytest.skip(f"this machine has no loopback address {host}")
    return cluster


def hosts_of(cluster):
    return keys_of({"hosts": [worker.identity.address.url[7:] for worker in cluster.workers]})[0]


@pytest.fixture(scope="session")
def reach(servers, tmp_path_factory, pytestconfig):
    """From a name in TARGETS to its `Target`."""
    folder = tmp_path_factory.mktemp("stores")
    local, made = Posix(root=str(folder / ROOT)), {}
    cluster = two_workers(folder)

    def served(kind, start, installed=True, *more):
        needs(installed, start.__name__)
        server = servers.get(start)
        return [
            f"storage={kind}",
            *keys_of(server.settings | {"root": ROOT}),
            *more,
        ], server.backing

    def make(name):
        kind, _, variant = name.partition("-")
        if name == "yours":
            words = shlex.split(pytestconfig.getoption("--storage"))
            under = shlex.split(pytestconfig.getoption("--under-store") or "") or words
            return words, experiment(*under, "dataset.path=.").storage
        if name in ("posix", "fsspec-file"):
            return [f"storage={kind}", f"storage.root={local.root}"], local
        if name == "fsspec-s3":
            _, backing = served("s3", real.minio, real.has_minio())
            login = {"options.key": backing.access_key, "options.secret": backing.secret_key}
            settings = {"root": f"s3://{ROOT}", "endpoint": backing.endpoint, **login}
            return ["storage=fsspec", *keys_of(settings)], backing
        if name == "s3-moto":
            return served("s3", emulated.moto)
        if name == "gcs":
            return served("gcs", emulated.gcs_emulator)
        if name == "alluxio_pages":
            return ["storage=alluxio_pages", hosts_of(cluster), f"storage.root=/{ROOT}"], local
        if name == "alluxio_s3-3xx":
            port = WorkerS3(cluster, "127.0.0.1").server_port
            WorkerS3(cluster, "127.0.0.2", port)
            hosts = [f"127.0.0.{n}:{port}" for n in (1, 2)]
            settings = {"hosts": hosts, "ufs_root": "s3://ref/", "root": f"s3://ref/{ROOT}"}
            return ["storage=alluxio_s3", *keys_of(settings)], local
        if name == "alluxio_fuse":
            return served(name, real.alluxio_fuse, real.has_alluxio_fuse())
        if kind == "s3":
            return served(kind, real.minio, real.has_minio(), f"storage.client={variant}")
        return served(kind, real.alluxio, real.has_alluxio(), f"storage.client={variant}")

    def target(name):
        if name not in made:
            made[name] = Target(name, *make(name))
        return made[name]

    return target


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and metafunc.module.__name__.endswith("test_contract"):
        names = ["yours"] if metafunc.config.getoption("--storage") else TARGETS
        marks = {name: () if name in QUICK_TARGETS else pytest.mark.slow for name in names}
        targets = [pytest.param(name, marks=mark) for name, mark in marks.items()]
        metafunc.parametrize("target", targets, indirect=True)


@pytest.fixture
def target(request, reach):
    return reach(request.param)
