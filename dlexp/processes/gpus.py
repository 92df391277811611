"""How busy this machine's GPUs are, by NVML, if its driver is there."""

import ctypes
from functools import cache
from statistics import fmean
from typing import Any


@cache
def _devices() -> tuple[Any, list[ctypes.c_void_p]]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None, []
    count = ctypes.c_uint()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return None, []
    handles = [ctypes.c_void_p() for _ in range(count.value)]
    found = [
        h
        for n, h in enumerate(handles)
        if not nvml.nvmlDeviceGetHandleByIndex_v2(n, ctypes.byref(h))
    ]
    return nvml, found


def gpu_share() -> float | None:
    """Return the mean over all GPUs of the share of time in which a kernel ran."""
    (nvml, handles), rates = _devices(), (ctypes.c_uint * 2)()
    shares = [rates[0] / 100 for h in handles if not nvml.nvmlDeviceGetUtilizationRates(h, rates)]
    return fmean(shares) if shares else None
