"""Find out whether the ranks of `dlexp.batches` listed the same data, without a collective.

Each rank lists for itself, and an id means one sample only if all found the same. Ranks leave a
fingerprint in the key-value store of their process group, and nobody waits for anybody: a program
may open its validation batches on one rank alone.
"""

import hashlib
import logging
import os
import sys
from collections import Counter
from typing import Any

import numpy as np

from dlexp.contracts import Experiment
from dlexp.errors import DlexpError
from dlexp.index import Index

logger = logging.getLogger("dlexp")

_openings: Counter[str] = Counter()
"""How often each dataset was opened on several ranks. Data may change between two openings."""


def distributed_place() -> tuple[int, int]:
    """This process's rank and the world size, by torch.distributed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def fingerprint(index: Index, rows: int) -> str:
    """Of the names, sizes and labels. Not of file times, which differ between copies."""
    digest = hashlib.sha256(str(rows).encode())
    for name in sorted(index.described):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(index.arrays[name]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


class Agreement:
    """Made at a rank's first pass. It leaves the fingerprint, or compares with the one there."""

    def __init__(self, experiment: Experiment, where: str, listed: str, samples: int) -> None:
        from torch.distributed.distributed_c10d import _get_default_store

        self._store: Any = _get_default_store()
        dataset = hashlib.sha256(ascii((where, experiment.dataset.model_dump())).encode())
        name, attempt = dataset.hexdigest(), os.environ.get("TORCHELASTIC_RESTART_COUNT")
        _openings[name] += 1
        self._key = f"dlexp/listing/{attempt}/{name}/{_openings[name]}"
        self._objection: str | None = None
        rank = distributed_place()[0]
        ours = f"{listed} {rank} {samples} {experiment.seed}"
        first = self._ask(lambda: self._store.compare_set(self._key, "", ours)) or ours
        their_listing, their_rank, their_samples, their_seed = first.split()
        if their_listing != listed:
            self._objection = (
                f"Ranks {their_rank} and {rank} listed different data in {where}: {their_samples} "
                f"and {samples} samples, so one id would mean different samples. Did files change "
                "while they started, or do their nodes hold different copies?"
            )
            self._ask(lambda: self._store.set(f"{self._key}/differs", self._objection))
        elif int(their_seed) != experiment.seed and experiment.sampler.shuffles:
            logger.warning(
                f"Rank {their_rank} has seed={their_seed} and rank {rank} seed={experiment.seed}, "
                "so their shares overlap and leave samples out. Give all ranks one seed."
            )

    def check(self) -> None:
        """Raise if any rank so far has found other data than the first."""
        key = f"{self._key}/differs"
        if self._objection is None:
            self._objection = self._ask(lambda: self._store.check([key]) and self._store.get(key))
        if self._objection:
            raise DlexpError(self._objection)

    def _ask(self, request: Any) -> str | None:
        """The store may live in a rank that has already finished."""
        if self._store is None:
            return None
        try:
            answer = request()
        except RuntimeError as error:
            logger.warning(f"The ranks' listings can no longer be compared: {error}")
            self._store = None
            return None
        return answer.decode() if answer else None
