"""Compile the transform of a torch Dataset, and spare it the decoding where its class is known."""

import copy
import logging
from functools import cache
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from dlexp.transforms.compiled import Compiled

_IMAGE_FOLDER = "torchvision.datasets.folder.DatasetFolder.__getitem__"
_TIMM = "timm.data.dataset.ImageDataset.__getitem__"
_PILLOW_LOADERS = ("default_loader", "pil_loader")
_log = logging.getLogger("dlexp")


def compile_dataset(dataset: Any) -> Any:
    """Return a shallow copy, of a subclass that compiles each transform that it is given."""
    clone, kind = copy.copy(dataset), type(dataset)
    if isinstance(dataset, Subset):
        clone.dataset = compile_dataset(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        clone.datasets = [compile_dataset(part) for part in dataset.datasets]
    elif "transform" not in vars(dataset):
        _log.warning(
            f"{kind.__name__} has no attribute `transform`, so dlexp.compile changed nothing. "
            "Compile the transform that it uses."
        )
    elif "_uncompiled" not in vars(kind):
        clone = _adopt(clone)
        if not _reads_bytes(clone):
            _log.warning(_advice(clone))
    return clone


def _advice(dataset: Any) -> str:
    name, transform = type(dataset).__name__, dataset.transform
    if transform is not None and not isinstance(transform, Compiled):
        return f"dlexp.compile knows no step of {name}.transform, which runs as it is."
    return (
        f"{name} still decodes each file whole. To skip that, give its transform the path or the "
        'bytes: `self.transform(path)`, in place of `Image.open(path).convert("RGB")`.'
    )


def _qualified(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def _reads_bytes(dataset: Any) -> dict[str, Any]:
    """Return the attributes that make a known class give its transform bytes, or none."""
    method = _qualified(getattr(dataset._uncompiled, "__getitem__", None))
    if method == _TIMM and dataset.input_img_mode == "RGB" and not dataset.load_bytes:
        return {"load_bytes": True}
    loader = _qualified(vars(dataset).get("loader")).removeprefix("torchvision.datasets.folder.")
    if method == _IMAGE_FOLDER and loader in _PILLOW_LOADERS:
        return {"loader": _read}
    return {}


def _read(path: str) -> bytes:
    return Path(path).read_bytes()


def _compiled(dataset: Any, transform: Any) -> Any:
    if transform is None or isinstance(transform, Compiled):
        return transform
    if _reads_bytes(dataset):
        return Compiled(transform)
    if not callable(transform):  # such a dataset does with a list what it likes
        return transform
    compiled = Compiled(transform)
    steps = [line for line in compiled.lines() if not line.is_container]
    if all(step.reason for step in steps):
        return transform
    # An unknown first step may be there to open a path, or to read text.
    return Compiled(transform, opens_files=False) if steps[0].reason else compiled


def _adopt(dataset: Any) -> Any:
    dataset.__class__ = _subclass(dataset.__class__)
    before = dataset.transform
    dataset.transform = before
    joint = vars(dataset).get("transforms")  # torchvision's pair of transform and target_transform
    if type(joint).__name__ == "StandardTransform" and getattr(joint, "transform", None) is before:
        dataset.transforms = copy.copy(joint)
        dataset.transforms.transform = dataset.transform
    return dataset


@cache
def _subclass(base: Any) -> type:
    def plain(self: Any, **changes: Any) -> Any:
        twin = object.__new__(base)
        vars(twin).update(vars(self), **changes)
        return twin

    def set_attribute(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, _compiled(self, value) if name == "transform" else value)

    def get_item(self: Any, index: Any) -> Any:
        if isinstance(self.transform, Compiled) and (changes := _reads_bytes(self)):
            try:
                return plain(self, **changes)[index]
            except OSError:  # the class has its own way with a bad file: timm takes the next
                pass
        return base.__getitem__(self, index)

    def reduce(self: Any, protocol: int) -> Any:
        return _adopt, (plain(self),)

    def shallow_copy(self: Any) -> Any:
        return _adopt(copy.copy(plain(self)))

    members: dict[str, Any] = {"_uncompiled": base, "__module__": base.__module__}
    members |= {"__setattr__": set_attribute, "__reduce_ex__": reduce, "__copy__": shallow_copy}
    if _qualified(getattr(base, "__getitem__", None)) in (_IMAGE_FOLDER, _TIMM):
        members["__getitem__"] = get_item
    return type(base)(base.__name__, (base,), members)  # type: ignore[no-any-return]
