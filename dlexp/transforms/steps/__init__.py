"""The rules for planning each step that dlexp knows, by library and exact class name."""

from functools import lru_cache

from dlexp.transforms.steps import (  # noqa: F401  (importing a module registers its steps)
    affine,
    colour,
    containers,
    conversion,
    crops,
    erasing,
    policies,
    presets,
    timm_policies,
)
from dlexp.transforms.steps.registry import KNOWN, ContainerRule, StepRule, library_of


@lru_cache(maxsize=1024)
def known(kind: type) -> StepRule | ContainerRule | None:
    """Return the rule for a class of steps, or None. A subclass of a known class is not known."""
    return KNOWN.get(f"{library_of(kind)}.{kind.__qualname__}")
