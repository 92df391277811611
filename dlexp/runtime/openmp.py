"""Keep torch's own thread pool out of a loader's worker threads."""

from collections.abc import Callable

import torch
from threadpoolctl import ThreadpoolController


def one_core_each() -> Callable[[], None]:
    """Return a function that limits torch to one core in the thread that calls it.

    `torch.set_num_threads` would change the trainer's threads too. OpenMP's limit is per thread.
    """
    openmp = ThreadpoolController().select(user_api="openmp")

    def limit() -> None:
        torch.get_num_threads()  # torch sets a new thread's limit on first use, so do that first
        openmp.limit(limits=1)

    return limit
