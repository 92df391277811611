"""Normalise images on the device. With `dataset.normalise=device` they are sent as uint8."""

from collections.abc import Sequence
from typing import Any

import torch

from dlexp.contracts import Batch
from dlexp.fields.images.recipes import MEAN, STD
from dlexp.tally import Tally


class Normalise:
    """Converts the named uint8 images of a batch to normalised float32 on their device."""

    def __init__(self, device: str, names: Sequence[str] = ("image",)) -> None:
        self._names = names
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
        self._gain, self._bias = (1 / 255 / std).to(device), (-mean / std).to(device)

    def __call__(self, batch: Batch, tally: Tally) -> Batch:
        return batch | {name: self._normalised(batch[name]) for name in self._names}

    def _normalised(self, images: Any) -> Any:
        if isinstance(images, torch.Tensor):
            return images.to(self._gain.device).float().mul_(self._gain).add_(self._bias)
        # The field holds a list of images for each sample.
        return images and [self._normalised(own) for own in images]
