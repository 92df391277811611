"""Parse the Alluxio properties that a client must be told, because no worker reports them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dlexp.errors import UsageError


def size_in_bytes(value: object) -> int:
    """Parse a size as Alluxio does, in binary units: "1MB" is 2**20 bytes."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]?)(?:i?b)?", str(value).strip().lower())
    size = int(float(found[1]) * 1024 ** " kmg".index(found[2] or " ")) if found else 0
    if size < 1:
        raise ValueError("it should be a size such as 1MB")
    return size


def _count(value: object) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,4}", str(value)):
        raise ValueError("it should be a whole number from 1 to 99999")
    return int(str(value))


_KNOWN: dict[str, tuple[str, Callable[[object], Any]]] = {
    "alluxio.worker.page.store.page.size": ("page_bytes", size_in_bytes),
    "alluxio.user.consistent.hash.virtual.node.count.per.worker": ("points", _count),
    "alluxio.worker.http.server.port": ("http_port", _count),
    "alluxio.worker.rest.port": ("s3_port", _count),
    "alluxio.cluster.name": ("cluster_name", str),
    "alluxio.etcd.username": ("etcd_user", str),
    "alluxio.etcd.password": ("etcd_password", str),
}


@dataclass(frozen=True)
class Properties:
    """The client's Alluxio properties. `points` is the number of virtual nodes per worker."""

    page_bytes: int = 2**20
    points: int = 5
    http_port: int = 28080
    s3_port: int = 29998
    cluster_name: str = "DefaultAlluxioCluster"
    etcd_user: str | None = None
    etcd_password: str | None = field(default=None, repr=False)

    @classmethod
    def read(cls, given: Mapping[str, Any] | None, page_size: object = None) -> "Properties":
        """Parse `storage.properties` and `storage.page_size`. Unknown properties are refused."""
        settings = [(f"properties.{name}", name, value) for name, value in _dotted(given or {})]
        if page_size is not None:
            settings.append(("page_size", "alluxio.worker.page.store.page.size", page_size))
        values: dict[str, Any] = {}
        for key, name, value in settings:
            if name not in _KNOWN:
                raise UsageError(
                    f"storage.{key} would have no effect. The client uses: {', '.join(_KNOWN)}."
                )
            attribute, parse = _KNOWN[name]
            try:
                if values.setdefault(attribute, parse(value)) != parse(value):
                    raise ValueError(f"{name} is also set, to something else")
            except ValueError as error:
                raise UsageError(f"Bad value storage.{key}={value}: {error}.") from None
        return cls(**values)


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested maps into pairs of a dotted name and a value, leaving out nulls.

    A dotted key arrives as nested maps from Hydra's command line, but may be flat in a YAML file.
    """
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
