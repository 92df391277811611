"""Describe dlexp's public interface as plain data.

To pin a release, run this file with that release's checkout on PYTHONPATH:
    python tests/release/interface.py > tests/release/COMMIT/interface.json
"""

import dataclasses
import inspect
import json
import re
from pkgutil import resolve_name

from pydantic import BaseModel

import dlexp
from dlexp import cli, contracts
from dlexp.config.compose import CONF, Composer, resolve
from dlexp.results import schema
from dlexp.results.tracking import flatten

# Outside `__all__`, but a part or a training loop cannot be written without them.
ALSO_PUBLIC = [
    *(f"dlexp.storage.remote.{name}" for name in ("Remote", "RemoteStore", "Patience")),
    *(f"dlexp.storage.faults.{name}" for name in ("Fault", "Missing", "Transient")),
    *("dlexp.errors.Impossible", "dlexp.errors.StallError", "dlexp.tally.Tally"),
    *("dlexp.index.Index", "dlexp.index.pack_keys"),
    *("dlexp.watching.Watched", "dlexp.watching.Waiting"),
]


def parameters(function):
    """Each as "name kind", and with "=default" if it has one."""
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        default = "" if parameter.default is parameter.empty else f" ={parameter.default!r}"
        found.append(f"{name} {parameter.kind.name}{default}")
    return found


def own_members(cls):
    """The public names that dlexp's own classes give it."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("dlexp"):
            names |= {*vars(base), *vars(base).get("__annotations__", ())}
    protocols = {"__len__", "__iter__", "__enter__", "__exit__", "__call__"}
    names = {name for name in names if not name.startswith("_") or name in protocols}
    return sorted(names - {"model_config", "model_post_init"})


def describe_class(cls):
    members = own_members(cls)
    calls = {}
    for name in members:
        if inspect.isfunction(member := inspect.getattr_static(cls, name, None)):
            calls[name] = parameters(member)
    if issubclass(cls, BaseModel):
        required = [name for name, field in cls.model_fields.items() if field.is_required()]
    else:
        required = []
        if inspect.isfunction(vars(cls).get("__init__")) or dataclasses.is_dataclass(cls):
            calls["__init__"] = parameters(cls.__init__)
    return {
        "bases": [base.__name__ for base in cls.__mro__[1:] if base.__module__.startswith("dlexp")],
        "members": members,
        "calls": calls,
        "required": sorted([*required, *getattr(cls, "__abstractmethods__", ())]),
        "tuple": list(getattr(cls, "_fields", ())),
    }


def describe_name(name):
    value = resolve_name(name)
    if inspect.isclass(value) and value.__module__.startswith("dlexp"):
        return describe_class(value)
    if inspect.isfunction(value):
        return {"calls": {"()": parameters(value)}}
    return {"value": value} if isinstance(value, int | str) else {}


def describe_option(option):
    """Every key that the option sets, with its value, and what it sweeps."""
    group = option.partition("=")[0]
    composed = Composer(None, "config").compose([option] if option else [])
    keys = dict(flatten(resolve(composed)))
    keys |= {f"sweeps.{key}": value for key, value in (composed.hydra.sweeper.params or {}).items()}
    if group in ("", "experiment"):
        return keys
    return {key: value for key, value in keys.items() if key.startswith(f"{group}.")}


def describe():
    options = ["", *(f"{file.parent.name}={file.stem}" for file in sorted(CONF.glob("*/*.yaml")))]
    configs = {option: describe_option(option) for option in options}
    targets = {v for keys in configs.values() for k, v in keys.items() if k.endswith("._target_")}
    records = [
        f"dlexp.results.schema.{name}"
        for name, value in vars(schema).items()
        if inspect.isclass(value) and issubclass(value, schema.Record)
    ]
    names = [f"dlexp.{name}" for name in dlexp.__all__]
    names += [f"dlexp.contracts.{name}" for name in contracts.__all__]
    return {
        "all": names,
        "names": {
            name: describe_name(name) for name in [*names, *ALSO_PUBLIC, *sorted(targets), *records]
        },
        "options": configs,
        "flags": sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", cli._HELP))),
        "verbs": list(cli._VERBS),
    }


if __name__ == "__main__":
    sections = []
    for section, facts in describe().items():  # a line for each name
        if isinstance(facts, dict):
            lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in facts.items())
            sections.append(f' "{section}": {{\n{lines}\n }}')
        else:
            sections.append(f' "{section}": {json.dumps(facts)}')
    print("{\n" + ",\n".join(sections) + "\n}")
