"""Give a user's code random numbers that follow from `seed`, the epoch and the data.

Ranks therefore never augment alike, however their programs were seeded, and loading never draws
from the trainer's generators.
"""

from contextlib import AbstractContextManager, nullcontext

import torch

from dlexp.contracts import Work
from dlexp.seeding import derive, drawing


def own_draws(work: Work, *place: int) -> AbstractContextManager[None]:
    """Return a context in which the user's code, if there is any, draws seeded random numbers.

    Args:
        work: It holds the run's seed and the user's code.
        place: The numbers that the seed is derived from, usually the epoch and a sample's id. A
            source that decodes several samples in one task seeds each of them again.

    Example:
        with own_draws(work, epoch, task.start):
            rows = work.source.decode(task, data, scope)
    """
    if not work.own_code:
        return nullcontext()
    # An iterable dataset may shuffle with a generator object that must agree between all ranks.
    objects = None if work.source.iterable else work.generators.within(work.source)
    return drawing(derive(work.seed, *place), objects)


def worker_seeds(work: Work, epoch: int, rank: int) -> torch.Generator:
    """Return a generator for a DataLoader, which otherwise seeds its workers from the trainer's."""
    return torch.Generator().manual_seed(derive(work.seed, epoch, rank))
