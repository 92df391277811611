"""Find the workers of Alluxio 3xx, from a list of hosts or through etcd's JSON gateway."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field

from dlexp.storage.alluxio.properties import Properties
from dlexp.storage.alluxio.ring import Ring, Worker
from dlexp.storage.faults import Fault, Transient
from dlexp.storage.http import Http
from dlexp.storage.paths import Address
from dlexp.storage.remote import RemoteStore


@dataclass(frozen=True)
class Cluster:
    """The settings for finding a cluster's workers: a fixed list of `hosts`, or else `etcd`."""

    hosts: tuple[Address, ...]
    etcd: Address | None = field(repr=False)
    properties: Properties

    def ring(self, store: RemoteStore, http: Http) -> Ring:
        """Return the workers' consistent hash ring.

        Requests to etcd use the store's retry policy.
        """
        if (etcd := self.etcd) is None:
            workers = [Worker.static(address) for address in self.hosts]
        else:
            workers = store.call_with_retries(
                "find the workers in etcd", lambda: self._live(etcd, http), etcd.url
            )
        return Ring(workers, self.properties.points)

    def _live(self, etcd: Address, http: Http) -> list[Worker]:
        """Return the workers that are currently registered in etcd."""
        prefix = f"/ServiceDiscovery/{self.properties.cluster_name}"
        # "0" follows "/" in ASCII, so this range covers every key under the prefix.
        span = {"key": _base64(f"{prefix}/"), "range_end": _base64(f"{prefix}0")}
        try:
            headers = {}
            if etcd.user:
                login = {"name": etcd.user, "password": etcd.password or ""}
                headers["Authorization"] = http.json(etcd, "/v3/auth/authenticate", login)["token"]
            entries = http.json(etcd, "/v3/kv/range", span, headers).get("kvs", ())
            workers = [self._worker(b64decode(entry["value"])) for entry in entries]
        except Transient:
            raise
        except Fault as fault:
            raise Fault(f"{fault}. Check storage.etcd_user and storage.etcd_password") from None
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise Fault(f"it holds something other than Alluxio's workers ({error!r})") from None
        if not workers:
            raise Fault(
                f"no worker is registered under {prefix}. Check that they run, and "
                "storage.properties.alluxio.cluster.name"
            )
        return workers

    def _worker(self, value: bytes) -> Worker:
        """Parse one worker's registration, which etcd holds as JSON."""
        entry = json.loads(value)
        identity, place = entry["Identity"], entry["WorkerNetAddress"]
        port = place.get("HttpServerPort") or self.properties.http_port
        address = Address("http", place["Host"], int(port))
        return Worker(address, bytes.fromhex(identity["identifier"]), int(identity["version"]))


def _base64(text: str) -> str:
    return b64encode(text.encode()).decode()
