"""Say which data a set of batches reads, so that states and ranks can be compared."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from dlexp.index import Array, Index
from dlexp.input.rank import RankInput
from dlexp.training.content import sample_content

FINGERPRINT = "the listing's fingerprint"


class Identity:
    """Describes the data of one open input. Nothing in it depends on where the data lies."""

    def __init__(self, index: Index, rank_input: RankInput) -> None:
        self._index, self._input = index, rank_input
        self.attributes = self.describe_attributes()
        """What a user's Dataset held when the input was opened."""

    def describe_attributes(self) -> dict[str, str]:
        """Return digests of what a user's map-style Dataset holds now. Other data has none."""
        from dlexp.training.own_data import describe_dataset  # it imports torch

        source = self._input.source
        return {} if source.dataset is None or source.iterable else describe_dataset(source.dataset)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the listing's names, sizes and labels. File times differ between copies."""
        return self._digest(self._index.described)

    def released_fingerprint(self) -> str | None:
        """Return the fingerprint that the last release gave this data, if it may differ."""
        dataset = self._input.experiment.dataset
        arrays = dataset.released_arrays(self._index, self._input.store)
        return self._digest(arrays) if arrays else None

    def _digest(self, arrays: Mapping[str, Array]) -> str:
        digest = hashlib.sha256(str(self._input.rows).encode())
        for name, array in sorted(arrays.items()):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()[:32]

    @cached_property
    def listing(self) -> dict[str, Any]:
        """What must be the same for a state to apply, by the names under which it is refused."""
        experiment = self._input.experiment
        return {
            "dataset": experiment.dataset.identity(),
            "the number of samples": self._input.rows,
            FINGERPRINT: self.fingerprint,
            "seed": experiment.seed,
        }

    @property
    def subset(self) -> dict[str, str]:
        """How `dataset.limit` chose its samples, if it left any out."""
        is_limited = self._input.work.limited
        return {"dataset.subset": self._input.experiment.dataset.subset} if is_limited else {}

    @cached_property
    def files(self) -> dict[str, str]:
        """A digest of pieces of the files, under a key that says which pieces were read."""
        rank_input = self._input
        if rank_input.work.source.opaque or rank_input.experiment.dataset.is_graph:
            return {}  # a graph's listing is its whole content
        content = sample_content(rank_input.source, rank_input.blocks, rank_input.store)
        return {f"files:{content.places}": content.digest}
