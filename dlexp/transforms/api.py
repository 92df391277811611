"""The public function `dlexp.compile`."""

from typing import Any

from torch.utils.data import Dataset

from dlexp.errors import UsageError
from dlexp.transforms.compiled import Compiled
from dlexp.transforms.datasets import compile_dataset


def compile(what: Any) -> Any:
    """Return a faster transform or Dataset that gives the same pixels for the same seed.

    For a transform, the result is a callable that takes a file's bytes, its path or a Pillow image.
    For a list or dict of transforms, the callable decodes once and returns a list or dict of views.
    For a Dataset, the result is a shallow copy whose `transform` is compiled, also when it is
    assigned later.

    Args:
        what: A torchvision or timm transform, a list or dict of transforms, or a Dataset. It is not
            changed.

    Raises:
        UsageError: If `what` is none of these.

    Example:
        dataset = dlexp.compile(ImageFolder("/data/train", transform))
    """
    if isinstance(what, Compiled):
        return what
    if isinstance(what, Dataset):
        return compile_dataset(what)
    views = list(what.values()) if isinstance(what, dict) else what
    if callable(what) or (isinstance(views, list | tuple) and views and all(map(callable, views))):
        return Compiled(what)
    if hasattr(what, "__getitem__") and hasattr(what, "transform"):
        return compile_dataset(what)
    raise UsageError(
        "dlexp.compile takes a transform, a list or dict of transforms, or a Dataset, and not "
        f"this {type(what).__name__}. Of a DataLoader, compile the dataset before you build it."
    )
