"""Start MinIO and Alluxio 2.9, which `make services` installs."""

import os
import re
import secrets
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from dlexp.demo.servers import reaper
from dlexp.demo.servers.daemon import HOST, Daemon, fetch, free_ports, program, services_dir, status
from dlexp.demo.servers.pool import ROOT, Server, Servers
from dlexp.results.schema import LocalServer
from dlexp.storage.s3 import S3

_UNDER_STORE = "alluxio"
_PORTS = ("master.rpc", "master.web", "worker.rpc", "worker.web", "proxy.web")


def has_minio() -> bool:
    return program("minio") is not None


def has_alluxio() -> bool:
    jars = (services_dir() / "alluxio").glob("alluxio-core-server-master-*.jar")
    return has_minio() and program("java") is not None and any(jars)


def has_alluxio_fuse() -> bool:
    helper = program("fusermount") or program("fusermount3")
    return has_alluxio() and helper is not None and os.path.exists("/dev/fuse")


def s3_settings(port: int, secret: str) -> dict[str, object]:
    """Return the `storage` keys for an S3 server on this loopback port."""
    login = {"access_key": "dlexp", "secret_key": secret, "profile": None, "anonymous": False}
    return {"endpoint": f"http://{HOST}:{port}", "region": "us-east-1", **login}


def minio(servers: Servers) -> Server:
    daemon, (port,), secret = servers.daemon("MinIO"), free_ports(1), secrets.token_hex(16)
    for bucket in (ROOT, _UNDER_STORE):
        (daemon.folder / "data" / bucket).mkdir(parents=True)
    binary = str(program("minio"))
    env = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(daemon.folder)}
    env |= {"MINIO_ROOT_USER": "dlexp", "MINIO_ROOT_PASSWORD": secret}
    daemon.start([binary, "server", "data", "--quiet", "--address", f"{HOST}:{port}"], env)
    health = f"http://{HOST}:{port}/minio/health/cluster"
    daemon.wait(lambda: status(health) == 200, servers.check_interrupt)
    said = subprocess.run([binary, "--version"], capture_output=True, text=True, env=env).stdout
    version = re.search(r"version (\S+)", said)
    about = LocalServer(name="MinIO", version=version[1] if version else "unknown", emulated=False)
    settings = s3_settings(port, secret)
    return Server(about, settings, S3.model_validate({"root": ROOT, **settings}), daemon)


def alluxio(servers: Servers) -> Server:
    """Start an Alluxio master, a worker and an S3 proxy, with the local MinIO as under-store."""
    under = servers.get(minio)
    master, worker, proxy = (servers.daemon(f"Alluxio {n}") for n in ("master", "worker", "proxy"))
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    (worker.folder / "cache").mkdir()
    tier = "worker.tieredstore.level0"
    properties = {
        "master.update.check.enabled": "false",  # otherwise Alluxio contacts its vendor
        **{f"{role}.hostname": HOST for role in ("master", "worker", "user")},
        **{f"{name.removesuffix('.rpc')}.bind.host": HOST for name in _PORTS},
        **{f"{name}.port": port for name, port in ports.items()},
        "master.journal.type": "NOOP",
        "master.metastore": "HEAP",
        "master.worker.connect.wait.time": "0s",
        "security.authorization.permission.enabled": "false",
        "web.ui.enabled": "false",
        "user.short.circuit.enabled": "false",  # short-circuit reads bypass the worker's counters
        f"{tier}.alias": "SSD",
        f"{tier}.dirs.mediumtype": "SSD",
        f"{tier}.dirs.path": worker.folder / "cache",
        f"{tier}.dirs.quota": shutil.disk_usage(worker.folder).free // 2,
        "master.mount.table.root.ufs": f"s3://{_UNDER_STORE}/",
        "underfs.s3.endpoint": under.settings["endpoint"],
        "underfs.s3.endpoint.region": under.settings["region"],
        "underfs.s3.disable.dns.buckets": "true",
        "underfs.s3.inherit.acl": "false",
    }
    lines = [f"alluxio.{name}={value}" for name, value in properties.items()]
    lines += [f"s3a.accessKeyId={under.settings['access_key']}"]
    lines += [f"s3a.secretKey={under.settings['secret_key']}"]
    (master.folder / "alluxio-site.properties").write_text("\n".join(lines))
    _java(master, master.folder, "alluxio.master.AlluxioMaster")
    _java(worker, master.folder, "alluxio.worker.AlluxioWorker")
    _java(proxy, master.folder, "alluxio.proxy.AlluxioProxy")

    web, gate = (f"http://{HOST}:{ports[name]}" for name in ("master.web", "proxy.web"))
    info = f"{web}/api/v1/master/info"
    master.wait(lambda: (fetch(info) or {}).get("workers"), servers.check_interrupt, worker)
    proxy.wait(lambda: status(f"{gate}/api/v1/proxy/info"), servers.check_interrupt)
    about = LocalServer(name="Alluxio", version=fetch(info)["version"], emulated=False)
    settings = {"endpoint": f"{gate}/api/v1/s3", "master": web}
    backing = under.backing.model_copy(update={"root": f"{_UNDER_STORE}/{ROOT}"})
    return Server(about, settings, backing, master)


def alluxio_fuse(servers: Servers) -> Server:
    """Mount the local Alluxio through FUSE, starting it first if need be."""
    cluster, daemon = servers.get(alluxio), servers.daemon("Alluxio FUSE mount")
    mount = daemon.folder / reaper.MOUNT
    mount.mkdir()
    _java(daemon, cluster.daemon.folder, "alluxio.fuse.AlluxioFuse", "-m", mount, "-a", "/")
    daemon.wait(mount.is_mount, servers.check_interrupt)
    settings = {"mount": str(mount), "master": cluster.settings["master"]}
    return replace(cluster, settings=settings, daemon=daemon)


def _java(daemon: Daemon, conf: Path, *command: object) -> None:
    """Start one of Alluxio's Java classes, with the properties in the folder `conf`."""
    places = {"home": daemon.folder, "work.dir": daemon.folder, "logs.dir": daemon.folder}
    places |= {"conf.dir": conf, "site.conf.dir": conf}
    options = ["-Xmx1g", f"-Djava.io.tmpdir={daemon.folder}", "-XX:-UsePerfData"]
    # The update check is also turned off here, in case the properties file is not found.
    options += ["-Dalluxio.master.update.check.enabled=false"]
    options += [f"-Dalluxio.{name}={folder}" for name, folder in places.items()]
    jars = services_dir().absolute() / "alluxio/*"
    env = {"LC_ALL": "C.UTF-8", "HOME": str(daemon.folder)}
    daemon.start([program("java"), *options, "-cp", jars, *command], env)
