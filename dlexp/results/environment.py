"""Describe the machine and the libraries, without importing them."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from dlexp.results.schema import Environment
from dlexp.runtime.host import usable_cpus, usable_memory

_LIBRARIES = (
    *("dlexp", "torch", "torchvision", "numpy", "pillow", "simplejpeg", "numba"),
    *("fsspec", "boto3", "obstore", "s3fs", "gcsfs", "pyarrow", "ray", "torch_xla"),
    *("nvidia-dali-cuda130", "spdl", "webdataset", "torch_geometric", "pyg_lib", "torch_quiver"),
)


def environment() -> Environment:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return Environment(
        host=platform.node(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu_model=_cpu_model(),
        cpus=usable_cpus(),
        memory_bytes=usable_memory().total,
        versions=versions,
    )


def _cpu_model() -> str | None:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return None
