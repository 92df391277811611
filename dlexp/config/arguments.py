"""Turn the arguments of the Python API into the overrides of the command line."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from dlexp import given
from dlexp.config.compose import AXES, CONF
from dlexp.config.overrides import BARE
from dlexp.errors import UsageError

Overrides = Sequence[str] | Mapping[str, Any]

_KEYS = {
    "dataset": "dataset.factory",
    "transform": "dataset.transform",
    "collate_fn": "dataset.collate_fn",
}


def words_of(overrides: Overrides, objects: Mapping[str, Any]) -> list[str]:
    """Return the overrides as a list, followed by overrides that name the Python objects."""
    words = list(_from_mapping(overrides)) if isinstance(overrides, Mapping) else _listed(overrides)
    keys = {word: word.lstrip("+").partition("=")[0] for word in words}
    if "dataset" in objects:
        chosen = [word for word in words if keys[word] == "dataset"]
        if chosen and chosen[-1].lstrip("+") != "dataset=custom":
            raise UsageError(f"dataset= is given as an object, so leave {chosen[-1]} out.")
        words = words if chosen else ["dataset=custom", *words]
    for role, value in objects.items():
        key = _KEYS[role]
        for word, typed in keys.items():
            names_another = f"{typed}.".startswith(f"{key}.") and not word.endswith("=null")
            if names_another and not (given.are_used(word) or typed == f"{key}.name"):
                raise UsageError(f"{role}= is given as an object, so leave {typed} out.")
        name = getattr(value, "__name__", None) or type(value).__name__
        words += [f"{key}._target_={given.__name__}.{role}", f"{key}.name={_value(name, key)}"]
    return words


def objects_of(dataset: Any, transform: Any, collate_fn: Any) -> dict[str, Any]:
    """Return the objects that were given, by their roles. An object of a wrong kind is refused."""
    if dataset is not None:
        _check_dataset(dataset)
        if transform is not None:
            raise UsageError(
                "transform= is for dlexp's image datasets. Your own Dataset applies its own: give "
                "it the transform, and speed that up with dlexp.compile."
            )
    if transform is not None:
        views = list(transform.values()) if isinstance(transform, Mapping) else transform
        for view in views if isinstance(views, list | tuple) and views else [transform]:
            _check_callable("transform", view, "an image")
    if collate_fn is not None:
        _check_callable("collate_fn", collate_fn, "a list of samples")
    objects = {"dataset": dataset, "transform": transform, "collate_fn": collate_fn}
    return {role: value for role, value in objects.items() if value is not None}


def _kind(value: Any) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__} itself"
    return f"an object of type {type(value).__name__}"


def _check_dataset(dataset: Any) -> None:
    data = sys.modules.get("torch.utils.data")
    is_iterable = data and isinstance(dataset, data.IterableDataset)
    has_items = hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
    if isinstance(dataset, str | os.PathLike):
        advice = "For a name or a folder, use the overrides dataset=NAME and dataset.path=FOLDER."
    elif data and isinstance(dataset, data.DataLoader):
        advice = "Pass its .dataset."
    elif is_iterable or has_items:
        return
    else:
        advice = "It needs __len__ and __getitem__, or to be an IterableDataset."
    raise UsageError(f"dataset= takes a torch Dataset, and got {_kind(dataset)}. {advice}")


def _check_callable(role: str, value: Any, argument: str) -> None:
    makes_a_transform = role == "transform" and isinstance(value, type)
    if makes_a_transform or not callable(value):
        raise UsageError(f"{role}= takes what is called on {argument}, and got {_kind(value)}.")


def _listed(overrides: Any) -> list[str]:
    if isinstance(overrides, str):
        raise UsageError(f"Give the overrides as a list: {overrides.split()}.")
    is_data = hasattr(overrides, "__getitem__") and not isinstance(overrides, Sequence)
    words = list(overrides) if hasattr(overrides, "__iter__") and not is_data else [overrides]
    for word in words:
        if not isinstance(word, str):
            raise UsageError(
                f"The config is a list such as ['loader.workers=4'], or a mapping, and got "
                f"{_kind(word)}. Pass objects as dataset=, transform= or collate_fn=."
            )
    return words


def _from_mapping(config: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    for name, value in config.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value:
            if key in AXES and "_target_" in value and (option := _option(key, value["_target_"])):
                yield f"{key}={option}"
            yield from _from_mapping(value, f"{key}.")
        else:
            yield f"{key}={_value(value, key)}"


def _option(axis: str, target: str) -> str | None:
    """Return the built-in option that has this `_target_`, so that a whole config can be given."""
    files = sorted((CONF / axis).glob("*.yaml"))
    return next((file.stem for file in files if f"_target_: {target}\n" in file.read_text()), None)


def _value(value: Any, key: str) -> str:
    """Return the value in Hydra's grammar."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Real):
        return str(value)
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return text if BARE.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{k}:{_value(v, key)}" for k, v in value.items()) + "}"
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return "[" + ",".join(_value(item, key) for item in value) + "]"
    raise UsageError(
        f"{key} takes plain data, and got {_kind(value)}. Pass objects beside the config, as "
        "dataset=, transform= or collate_fn=."
    )
