"""Gather the ranks' evaluation results for Hugging Face's `Trainer`, with each sample once.

Trainer expects each rank's rows in turn, and repeats only at the very end. dlexp gives a rank one
consecutive share and pads it, so the gathered rows are chosen and ordered by their ids.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from dlexp.errors import UsageError


def without_padding(
    ids: torch.Tensor, inputs: Mapping[str, Any], is_padding: torch.Tensor
) -> tuple[torch.Tensor, Mapping[str, Any]]:
    """Return a batch's ids and model inputs without the repeats, which would weigh in its loss.

    A batch stays whole if it has only repeats, or if its inputs do not have a row for each id.
    """
    has_rows = (
        isinstance(value, torch.Tensor) and value.shape[:1] == ids.shape
        for value in inputs.values()
    )
    if not is_padding.any() or is_padding.all() or not all(has_rows):
        return ids, inputs
    kept = {name: value[~is_padding.to(value.device)] for name, value in inputs.items()}
    return ids[~is_padding], kept


class EachOnce:
    """A gatherer for one evaluation, which keeps each sample's result once.

    Call `take_ids` with each batch's ids, and then `gather` with that batch's results.
    """

    def __init__(self, accelerator: Any, batch_size: int) -> None:
        self._accelerator, self._batch_size = accelerator, batch_size
        self._ids: dict[int, None] = {}
        """The ids of the rows that were kept, in the order in which they came."""
        self._is_new = torch.zeros(0, 0, dtype=torch.bool)
        """A mask, with a row for each rank, of the samples in the latest batches that were kept."""

    def take_ids(self, own_ids: torch.Tensor) -> None:
        """Find which rows of all ranks' batches are samples that have not come before."""
        if (own_ids < 0).any():
            raise UsageError("An iterable dataset's rows have no ids. Evaluate on it directly.")
        ids = self._from_all_ranks(own_ids.to(self._accelerator.device), filler=-1)
        is_new = []
        for sample in ids.flatten().tolist():
            is_new.append(sample >= 0 and sample not in self._ids)
            if sample >= 0:
                self._ids[sample] = None
        self._is_new = torch.tensor(is_new).reshape(ids.shape)

    def _from_all_ranks(self, tensor: torch.Tensor, filler: int = 0) -> torch.Tensor:
        """Return the ranks' tensors, stacked. Shorter ones are filled up with rows of `filler`."""
        padded = self._accelerator.pad_across_processes(tensor, dim=0, pad_index=filler)
        gathered: torch.Tensor = self._accelerator.gather(padded)
        return gathered.reshape(self._accelerator.num_processes, *padded.shape)

    def gather(self, results: Any) -> Any:
        """Return the new rows of all ranks, for each tensor in `results`."""
        return recursively_apply(self._new_rows, results)

    def _new_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        every, rows = self._from_all_ranks(torch.atleast_1d(tensor)), self._is_new.shape[1]
        if every.shape[1] not in (rows, self._batch_size):  # Trainer repeats a loss that often
            return every.flatten(0, 1)
        return every[:, :rows][self._is_new.to(every.device)]

    def sorted(self, results: Any) -> Any:
        """Return the gathered arrays with their rows in the order of the ids."""
        order = np.argsort(list(self._ids))

        def in_order(array: Any) -> Any:
            return array[order] if array.shape[:1] == order.shape else array

        return recursively_apply(in_order, results, test_type=lambda x: isinstance(x, np.ndarray))

    def sorted_for(self, compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
        """Return a `compute_metrics` whose `EvalPrediction` is in the order of the ids."""

        def on_sorted(prediction: Any) -> Any:
            names = ("predictions", "label_ids", "inputs", "losses")
            parts = {name: self.sorted(getattr(prediction, name)) for name in names}
            return compute_metrics(type(prediction)(**parts))

        return on_sorted
