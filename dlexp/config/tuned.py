"""Write a command, with more overrides, as a config file of its own."""

import os
from collections.abc import Sequence
from functools import reduce
from typing import Any

import yaml

from dlexp.config.command import Command
from dlexp.config.compose import GROUPS
from dlexp.config.jobs import variant
from dlexp.errors import writing
from dlexp.runtime.secrets import redact

NAME = "tuned"


def write(command: Command, words: Sequence[str]) -> list[str]:
    """Write tuned.yaml into the command's folder. Return the keys that it omits as secrets."""
    job = variant(command, words, command.folder)
    groups, values, left_out = {}, dict[str, Any](), []
    for key, _, text in (word.lstrip("+").partition("=") for word in job.overrides):
        *path, name = key.split(".")
        if key in GROUPS:
            groups[key] = text
        elif not key.startswith(("tune.", "explain.", "size.", "~")):
            value = reduce(lambda level, part: level[part], path, job.asked)[name]
            if redact(value, key) != value:
                left_out.append(key)
            else:
                reduce(lambda level, part: level.setdefault(part, {}), path, values)[name] = value
    defaults = [command.config_name, *({f"override {g}": name} for g, name in groups.items())]
    if command.config_dir is not None:
        values["hydra"] = {"searchpath": [f"file://{os.path.abspath(command.config_dir)}"]}
    text = yaml.safe_dump({"defaults": [*defaults, "_self_"], **values}, sort_keys=False)
    with writing(file := command.folder / f"{NAME}.yaml"):
        file.write_text(text)
    return left_out
