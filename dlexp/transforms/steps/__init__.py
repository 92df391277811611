"""How each step that dlexp knows is planned, by the library and the exact name of its class."""

from functools import lru_cache

from dlexp.transforms.steps import (  # noqa: F401  (each registers its steps)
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
from dlexp.transforms.steps.registry import KNOWN, Container, Step, library_of


@lru_cache(maxsize=1024)
def known(kind: type) -> Step | Container | None:
    """Return how a class of steps is planned. A subclass has another name, and is unknown."""
    return KNOWN.get(f"{library_of(kind)}.{kind.__qualname__}")
