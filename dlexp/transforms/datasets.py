"""Compile the transform of a torch Dataset, and spare it the decoding where its class is known."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from dlexp.transforms.compiled import Compiled, summary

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
            _log.warning(_advice(kind.__name__, clone.transform))
    return clone


class InPlace:
    """Compiles a script's own Dataset objects for a while, as `watch.compile` needs.

    Only compiled transforms are kept between calls. All else is read from the dataset each time,
    so datasets that share a transform keep their own labels, loaders and later changes.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._transforms: dict[tuple[type, int, bool], tuple[Any, Any]] = {}
        """Each original, which keeps its id in use, and what `_compiled` made of it."""

    @contextmanager
    def compiled(self, dataset: Any) -> Iterator[bool]:
        """Give the dataset its compiled transform within the block. Yield whether it has one."""
        attributes, kind = vars(dataset), type(dataset)
        original = attributes["transform"]
        if hasattr(kind, "_uncompiled") or (faster := self._transform_for(dataset)) is original:
            yield False
            return
        ours = {"transform": faster} | _joint_transform(dataset, original, faster)
        theirs = {name: attributes[name] for name in ours}
        if _reads_bytes(dataset):  # no other class needs a change, so its code sees its own type
            object.__setattr__(dataset, "__class__", _subclass(dataset.__class__))
        attributes.update(ours)
        try:
            yield True
        finally:
            object.__setattr__(dataset, "__class__", kind)
            for name, value in ours.items():
                if attributes.get(name) is value:  # or else the dataset has set another meanwhile
                    attributes[name] = theirs[name]

    def _transform_for(self, dataset: Any) -> Any:
        name, original = type(dataset).__name__, vars(dataset)["transform"]
        key = type(dataset), id(original), bool(_reads_bytes(dataset))
        if key not in self._transforms:
            self._transforms[key] = original, original  # a failure is not tried again
            faster = _compiled(dataset, original)
            self._transforms[key] = original, faster
            if faster is not original:
                self._say(f"{name}.transform: {summary(faster.lines())}.")
            if not _reads_bytes(dataset) and not isinstance(original, Compiled):
                self._say(_advice(name, faster))
        return self._transforms[key][1]


def _advice(name: str, transform: Any) -> str:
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
    kind = vars(type(dataset)).get("_uncompiled", type(dataset))
    method = _qualified(getattr(kind, "__getitem__", None))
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
    vars(dataset).update(_joint_transform(dataset, before, dataset.transform))
    return dataset


def _joint_transform(dataset: Any, before: Any, after: Any) -> dict[str, Any]:
    """Return a new `transforms`, if that is torchvision's pair of `before` and a target's."""
    joint: Any = vars(dataset).get("transforms")
    if type(joint).__name__ != "StandardTransform" or vars(joint).get("transform") is not before:
        return {}
    joint = copy.copy(joint)
    joint.transform = after
    return {"transforms": joint}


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
