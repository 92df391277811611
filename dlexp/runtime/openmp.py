"""Stop torch from running its own thread pool inside a loader's worker threads."""

from collections.abc import Callable

import torch
from threadpoolctl import ThreadpoolController


def one_core_each() -> Callable[[], None]:
    """Return a function that limits torch to one core in the thread that calls it.

    `torch.set_num_threads` would affect the trainer's threads too, but OpenMP's limit is per
    thread.
    """
    openmp = ThreadpoolController().select(user_api="openmp")

    def limit() -> None:
        torch.get_num_threads()  # torch sets a thread's limit on first use, which must come first
        openmp.limit(limits=1)

    return limit
