"""The decorators with which steps are registered, and what their plans share."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from dlexp.imaging import codes
from dlexp.transforms.draws import Draws, as_float32
from dlexp.transforms.picture import (
    BLACK,
    BYTES,
    IMAGE,
    VALUES,
    WRAPPED,
    Fill,
    Picture,
    Unsupported,
)

Plan = Callable[[Any, Picture, Draws], None]
"""Given the library's own object, it draws what that would, and adds to the picture."""
Choose = Callable[[Any, Draws], Iterable[Any]]
F = TypeVar("F")
ANY_PICTURE = (IMAGE, BYTES, VALUES)


class Step(NamedTuple):
    plan: Plan
    forms: tuple[int, ...]
    """Those that it may be planned on."""
    tolerance: int
    """The grey levels that it may differ by, where the library's arithmetic is not integer."""
    seeds: int
    """How many a probe needs to see all its branches."""


class Container(NamedTuple):
    choose: Choose
    """Given the library's own object, it returns the steps that this sample passes through."""
    attribute: str
    """The one that holds its steps."""


KNOWN: dict[str, Step | Container] = {}


@lru_cache(maxsize=1024)
def library_of(kind: Any) -> str | None:
    """Return `v1`, `v2`, `timm` or `torch` for a class or function of theirs."""
    module = f"{getattr(kind, '__module__', '')}."
    for prefix, library in (
        ("torchvision.transforms.v2.", "v2"),
        ("torchvision.transforms.", "v1"),
        ("timm.data.", "timm"),
        ("torch.nn.modules.container.", "torch"),
    ):
        if module.startswith(prefix):
            return library
    return None


def is_v2(step: Any) -> bool:
    return library_of(step.__class__) == "v2"


def _qualified(names: str) -> Iterable[str]:
    """A name without a library stands for both versions of torchvision."""
    for name in names.split():
        yield from [name] if "." in name else [f"v1.{name}", f"v2.{name}"]


def plans(
    names: str, forms: tuple[int, ...] = (IMAGE,), tolerance: int = 0, seeds: int = 6
) -> Callable[[Plan], Plan]:
    def register(plan: Plan) -> Plan:
        for name in _qualified(names):
            wrapped = [form + WRAPPED for form in forms if form != IMAGE and name[:2] == "v2"]
            KNOWN[name] = Step(plan, (*forms, *wrapped), tolerance, seeds)
        return plan

    return register


def chooses(names: str, attribute: str = "transforms") -> Callable[[Choose], Choose]:
    def register(choose: Choose) -> Choose:
        KNOWN.update(dict.fromkeys(_qualified(names), Container(choose, attribute)))
        return choose

    return register


def happens(step: Any, draws: Draws) -> bool:
    """Draw whether a step with a probability `p` is applied."""
    return draws.rand() < as_float32(step.p)


_FILTERS: dict[str | int, int] = {
    "nearest": codes.NEAREST,
    "nearest-exact": codes.NEAREST,
    "lanczos": codes.LANCZOS,
    "bilinear": codes.BILINEAR,
    "bicubic": codes.BICUBIC,
    "box": codes.BOX,
    "hamming": codes.HAMMING,
    **{number: number for number in range(6)},
}


@lru_cache(maxsize=64)
def filter_of(interpolation: Any) -> int:
    """Return Pillow's number for an `InterpolationMode`, its name, or that number."""
    if (kind := _FILTERS.get(getattr(interpolation, "value", interpolation))) is None:
        raise Unsupported
    return kind


def affine_filter_of(interpolation: Any) -> int:
    if (kind := filter_of(interpolation)) not in (codes.NEAREST, codes.BILINEAR, codes.BICUBIC):
        raise Unsupported
    return kind


def fill_of(step: Any, picture: Picture) -> Fill:
    """Return a torchvision step's colour for what lies outside the picture."""
    if not is_v2(step):
        return colour_of(step.fill, picture)
    if len(step._fill) != 1 or "others" not in step._fill:  # it has one for each type of input
        raise Unsupported
    return colour_of(step._fill["others"], picture)


def colour_of(fill: Any, picture: Picture) -> Fill:
    if fill is None or fill == 0:
        return BLACK
    levels = [fill] * picture.planes if isinstance(fill, int | float) else fill
    if not isinstance(levels, list | tuple) or len(levels) != picture.planes:
        raise Unsupported
    if not all(0 <= level < 256 for level in levels):
        raise Unsupported
    red, green, blue = map(int, list(levels) * (3 // picture.planes))
    return red, green, blue
