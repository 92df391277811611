"""Build and call the user's own code."""

from collections.abc import Callable
from typing import Any

from dlexp.errors import UsageError, describe


def build(config: dict[str, Any], key: str, advice: str) -> Any:
    from hydra.utils import instantiate

    try:
        return instantiate(config, _convert_="all")
    except Exception as error:
        raise UsageError(
            f"Cannot build {key} ({config['_target_']}): {describe(error.__cause__ or error)}\n"
            f"{advice}"
        ) from None


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's code. A profile takes what lies under this frame to be theirs."""
    return function(*arguments)
