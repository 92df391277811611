"""Make torch's `get_worker_info()` answer in dlexp's own workers as it does in a DataLoader's.

User code seeds its own generators from that answer. Without it, all workers would draw alike.
"""

from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import collate, worker

from dlexp.contracts import Work
from dlexp.loaders.draws import worker_seeds


class Role(NamedTuple):
    """A worker's place in one pass. Each request carries it, as a worker may outlive a pass."""

    id: int
    num_workers: int
    seed: int

    def assume(self, dataset: Any) -> None:
        """Make `get_worker_info()` return this role and the user's dataset, in a worker."""
        worker._worker_info = worker.WorkerInfo(**self._asdict(), dataset=dataset)
        if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
            collate.default_collate_fn_map[torch.Tensor] = _stack


def roles(work: Work, epoch: int, rank: int, count: int) -> list[Role]:
    """Return the roles of `count` workers, with the seeds that `loader=torch` gives its own."""
    seeds = worker_seeds(work, epoch, rank)
    base = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=seeds))
    return [Role(number, count, base + number) for number in range(count)]


def _stack(batch: list[torch.Tensor], **options: Any) -> Any:
    """Collate tensors in private memory. In a worker, torch would put them into /dev/shm."""
    if batch[0].is_nested or batch[0].layout != torch.strided:
        return collate.collate_tensor_fn(batch, **options)  # which explains its refusal
    return torch.stack(batch)
