"""A user's own transform, in place of the recipe."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from dlexp.errors import DlexpError, UsageError, describe
from dlexp.user_code import build, call


class Transform:
    def __init__(self, config: dict[str, Any]) -> None:
        self._call = build(
            config,
            "dataset.transform",
            "The target is imported and called once, and must return the transform. For a "
            "function that itself takes the image, add dataset.transform._partial_=true.",
        )
        if not callable(self._call):
            kind = type(self._call).__name__
            raise UsageError(
                f"dataset.transform gave a {kind}, which cannot be called on an image."
            )

    def __call__(self, image: Image.Image, key: str) -> torch.Tensor:
        """The transform's output as one row. Its errors are the code's, and never skipped."""
        try:
            out = call(self._call, image)
        except Exception as error:
            raise DlexpError(f"dataset.transform failed on {key}: {describe(error)}") from error
        if isinstance(out, np.ndarray):
            out = torch.from_numpy(np.require(out, requirements=["C", "W"]))
        if not isinstance(out, torch.Tensor):
            raise UsageError(
                f"dataset.transform returned a {type(out).__name__} for {key}. It must return one "
                "tensor or array: end it with ToTensor, or stack its outputs."
            )
        return out.detach().as_subclass(torch.Tensor)[None]
