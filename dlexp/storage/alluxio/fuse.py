"""The store for a folder under an Alluxio FUSE mount."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from dlexp.contracts import CacheBytes
from dlexp.errors import DlexpError, UsageError
from dlexp.storage.alluxio.counters import Counters
from dlexp.storage.posix import Folder


@dataclass(frozen=True)
class FuseFolder(Folder):
    """A local `Folder` that also checks that its mount is alive, and reports cache counters."""

    mount: str
    counters: Counters | None

    @property
    def details(self) -> dict[str, str]:
        return {"storage": "alluxio_fuse"}

    def _check_mount(self) -> None:
        """Raise `UsageError` unless `storage.mount` is a FUSE mount that responds.

        If Alluxio were not mounted, dlexp would measure the local folder beneath the mount point,
        and report the figures as Alluxio's.
        """
        kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
        kind = kinds.get(os.path.realpath(self.mount))
        if kind is None:
            raise UsageError(
                f"storage.mount={self.mount} is not a mount point. Is Alluxio mounted?"
            )
        if "fuse" not in kind:
            raise UsageError(f"storage.mount={self.mount} is {kind}, not FUSE. Use storage=posix.")
        try:
            os.stat(self.mount)
        except OSError as error:
            raise UsageError(f"The mount {self.mount} does not answer: {error.strerror}.") from None

    def preload(self) -> None:
        self._check_mount()

    def list_some(
        self, ignore: Callable[[str], bool], may_enter: Callable[[str], bool]
    ) -> Iterator[tuple[str, int]]:
        self._check_mount()
        return super().list_some(ignore, may_enter)

    def _failure(self, path: str, error: OSError) -> DlexpError:
        self._check_mount()  # if the mount is gone, every file would seem to be missing
        return super()._failure(path, error)

    def cache_counters(self) -> dict[str, CacheBytes]:
        return self.counters.read() if self.counters else {}
