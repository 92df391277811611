"""Build what a `_target_` names in the user's own code."""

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
