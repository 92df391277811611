"""Ask NVML how busy some GPUs are, if its driver is there."""

import ctypes
from collections.abc import Iterable
from functools import cache
from statistics import fmean
from typing import Any


@cache
def _nvml() -> Any:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() else nvml


@cache
def _handle(uuid: str) -> ctypes.c_void_p | None:
    """Find a GPU by its UUID. NVML's numbers ignore CUDA_VISIBLE_DEVICES, and CUDA's do not."""
    nvml, handle = _nvml(), ctypes.c_void_p()
    if nvml is None or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)):
        return None
    return handle


def gpu_share(uuids: Iterable[str]) -> float | None:
    """Return the mean share of time in which a kernel ran, or None if NVML cannot tell.

    Args:
        uuids: The GPUs, as `nvidia-smi -L` names them: "GPU-" and the UUID.
    """
    rates, shares = (ctypes.c_uint * 2)(), []
    for handle in map(_handle, uuids):
        if handle is None or _nvml().nvmlDeviceGetUtilizationRates(handle, rates):
            return None
        shares.append(rates[0] / 100)
    return fmean(shares) if shares else None
