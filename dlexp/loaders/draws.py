"""Give a user's Dataset or transform random numbers that depend on `seed`, the epoch and the data.

So ranks never augment alike, however their programs were seeded, and the trainer's own random
numbers stay its own.
"""

from contextlib import AbstractContextManager, nullcontext

import torch

from dlexp.contracts import Work
from dlexp.seeding import derive, drawing


def own_draws(work: Work, *place: int) -> AbstractContextManager[None]:
    """Return a block in which the user's code, if there is any, draws the numbers of this place.

    A place is an epoch and a sample's id. A source that decodes several samples in one task seeds
    each of them again.
    """
    return drawing(derive(work.seed, *place)) if work.own_code else nullcontext()


def worker_seeds(work: Work, epoch: int, rank: int) -> torch.Generator:
    """Return a generator for a DataLoader, which would else seed its workers from the trainer's."""
    return torch.Generator().manual_seed(derive(work.seed, epoch, rank))
