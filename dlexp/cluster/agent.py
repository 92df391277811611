"""Use the key-value store of torchrun's agent. This imports torch, so it runs in a child."""

import os
from datetime import timedelta


def through_agent(link: object, key: str, port: int | None, timeout_s: float) -> int:
    """Publish a port in the store of torchrun's agent, or with None, wait for it there."""
    import torch.distributed as dist

    address, theirs = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, theirs, timeout=timedelta(seconds=timeout_s))
    if port is not None:
        store.set(key, str(port))
    return int(store.get(key))
