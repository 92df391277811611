"""Exchange node 0's port through the key-value store of torchrun's agent.

This needs torch, which the supervisor never imports, so it runs in a child process.
"""

import os
import time
from datetime import timedelta

from dlexp.errors import DlexpError
from dlexp.runtime.clock import AwakeClock

_TICK_S = 0.05


def through_agent(link: object, key: str, port: int | None, timeout_s: float) -> int:
    """Publish node 0's port, or wait until it is published, and return it.

    Args:
        link: The child's link to its supervisor, which is not used.
        key: The key in the agent's store.
        port: The port to publish on node 0, and None on the other nodes.
        timeout_s: How long to wait.
    """
    import torch.distributed as dist

    address, theirs = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, theirs, timeout=timedelta(seconds=timeout_s))
    if port is not None:
        store.set(key, str(port))
    clock = AwakeClock()  # the store's own timeout would count time spent suspended
    while not store.check([key]):
        time.sleep(_TICK_S)
        if clock.read(longest_step_s=0.5) > timeout_s:
            raise DlexpError(
                f"Node 0 did not start within {timeout_s:g} s. If it is only slow, raise "
                "stall_timeout_s."
            )
    return int(store.get(key))
