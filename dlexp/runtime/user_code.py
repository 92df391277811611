"""Instantiate and call the user's own code."""

from collections.abc import Callable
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
