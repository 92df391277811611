"""Instantiate and call the user's own code."""

import os
import site
import sysconfig
from collections.abc import Callable
from functools import cache
from typing import Any

from dlexp.errors import UsageError, describe


def build(config: dict[str, Any], key: str, advice: str) -> Any:
    """Instantiate a Hydra config that names the user's code, or raise `UsageError`.

    Args:
        config: The `_target_` and its arguments.
        key: The config key that holds `config`, for the error message.
        advice: A sentence about what the target should be, which ends the error message.
    """
    from hydra.utils import instantiate

    try:
        return instantiate(config, _convert_="all")
    except Exception as error:
        raise UsageError(
            f"Cannot build {key} ({config['_target_']}): {describe(error.__cause__ or error)}\n"
            f"{advice}"
        ) from None


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. The profiler attributes every frame below this one to the user."""
    return function(*arguments)


def is_users_file(file: object) -> bool:
    """Return whether a source file is the user's, and not part of Python, a library or dlexp."""
    return isinstance(file, str) and not file.startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    dlexp = os.path.dirname(os.path.dirname(__file__))
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return ("<frozen ", *(folder + os.sep for folder in [*folders, dlexp]))
