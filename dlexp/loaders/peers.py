"""Helpers for the loaders of other libraries, which read and decode for themselves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dlexp.contracts import Batch, EncodedImages, ImageRecipe, Work
from dlexp.errors import DlexpError, IncompatibleOptions, SampleError
from dlexp.runtime.secrets import redact


def encoded(work: Work) -> Any:
    """Return the source's `EncodedImages` or `EncodedTable`, as the loader's `encodings` ask."""
    return work.source.encoded()


def check(work: Work, name: str) -> None:
    """Refuse remote storage and `on_error=skip`, which the loader called `name` cannot handle."""
    if work.store.local_path("") is None:
        raise IncompatibleOptions(f"{name} reads only file systems. Use loader=pipeline or torch.")
    check_no_skipping(work, name)


def check_no_skipping(work: Work, name: str) -> None:
    if work.skip_bad:
        raise IncompatibleOptions(f"{name} cannot skip one sample. Use on_error=fail.")


def recipe_of(images: EncodedImages, name: str) -> ImageRecipe:
    """Return the built-in image recipe. Refuse a user's transform, which `name` cannot run."""
    if images.recipe is None:
        raise IncompatibleOptions(
            f"{name} has its own operators, and cannot run dataset.transform."
        )
    return images.recipe


def labelled(images: EncodedImages, ids: torch.Tensor, image: torch.Tensor) -> Batch:
    """Return a batch of these images, with their ids and their labels from the index."""
    labels = torch.from_numpy(images.index.arrays["label"][ids.numpy()])
    return {"id": ids, "image": image, "label": labels}


@contextmanager
def explained(who: Callable[[], str]) -> Iterator[None]:
    """Turn another library's error into a short `SampleError` that names `who()`."""
    try:
        yield
    except DlexpError:
        raise
    except Exception as error:
        lines = [line for line in redact(str(error)).splitlines() if line.strip()]
        text = " ".join(line for line in lines if not line.startswith((" ", "[frame")))
        raise SampleError(f"{who()} failed: {text[:600]}") from error
