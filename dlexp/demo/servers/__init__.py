"""Run servers on loopback, for trying a storage without an account. The tests use them too."""

from collections.abc import Callable

from dlexp.contracts import Served
from dlexp.demo.servers import emulated, real
from dlexp.demo.servers.pool import Server, Servers
from dlexp.errors import UsageError

__all__ = ["Server", "Servers", "serve"]

_REAL = {
    "minio": (real.minio, real.has_minio),
    "alluxio": (real.alluxio, real.has_alluxio),
    "alluxio_fuse": (real.alluxio_fuse, real.has_alluxio_fuse),
}
_EMULATED: dict[str, Callable[..., Server]] = {
    "moto": emulated.moto,
    "gcs_emulator": emulated.gcs_emulator,
    "page_emulator": emulated.page_emulator,
}


def serve(servers: Servers, storage: Served) -> Server:
    """Return the first of the storage's `local_servers` that is installed, started if need be.

    Args:
        servers: The command's running servers, which a newly started one joins.
        storage: The storage option that needs a server.

    Example:
        with Servers() as servers:
            server = serve(servers, S3())
            store = server.reach(S3()).open("val")
    """
    for name in storage.local_servers:
        if name in _EMULATED:
            return servers.get(_EMULATED[name], *storage.server_arguments(name))
        start, installed = _REAL[name]
        if installed():
            return servers.get(start)
    raise UsageError(
        f"This storage has no emulator. Set storage.{storage.address_keys[0]} and dataset.path, "
        "or install FUSE and run `make services` for a local Alluxio."
    )
