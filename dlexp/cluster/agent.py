"""Use the key-value store of torchrun's agent. This imports torch, so it runs in a child."""

import os
import time
from datetime import timedelta

from dlexp.errors import DlexpError
from dlexp.processes.clock import AwakeClock

_TICK_S = 0.05


def through_agent(link: object, key: str, port: int | None, timeout_s: float) -> int:
    """Publish a port in the store of torchrun's agent, or with None, wait for it there."""
    import torch.distributed as dist

    address, theirs = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, theirs, timeout=timedelta(seconds=timeout_s))
    if port is not None:
        store.set(key, str(port))
    clock = AwakeClock()  # the store's own timeout would count a suspension
    while not store.check([key]):
        time.sleep(_TICK_S)
        if clock.read(longest_step_s=0.5) > timeout_s:
            raise DlexpError(
                f"Node 0 did not start within {timeout_s:g} s. If it is only slow, raise "
                "stall_timeout_s."
            )
    return int(store.get(key))
