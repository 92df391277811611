"""Check a step's plan against the step itself, with the libraries that are installed."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dlexp.errors import describe
from dlexp.imaging.sources import Source
from dlexp.runtime.process_state import ignoring
from dlexp.seeding import global_states, seed_globals, seeded_globals
from dlexp.transforms.draws import GlobalDraws
from dlexp.transforms.picture import (
    ERASED,
    VALUES,
    WRAPPED,
    Patch,
    Picture,
    Table,
    Unsupported,
    render,
)
from dlexp.transforms.steps import known
from dlexp.transforms.steps.registry import Container, Step

_LEVELS = torch.arange(256, device="cpu").div(255)
_TABLES = {planes: Table(_LEVELS.repeat(planes, 1, 1)) for planes in (1, 3)}


class Verdict(NamedTuple):
    step: Any
    """Kept, so that no other step gets its `id`."""
    how: Step | Container | None
    """None if it runs as it is."""
    forms: dict[int, int]
    """Those that it is planned on, each with the form that it gives."""
    reason: str = ""
    disagrees: bool = False


class _Disagreement(Exception):
    pass


def probe(step: Any) -> Verdict:
    """Return how a step is to run. No code of the user's is called, and no generator moves."""
    if (how := known(step.__class__)) is None:
        inherits = any(known(base) for base in type(step).__mro__)
        return Verdict(step, None, {}, "a subclass" if inherits else "not known")
    own = vars(step)
    if own.get("_forward_hooks") or own.get("_forward_pre_hooks") or "forward" in own:
        return Verdict(step, None, {}, "it has hooks")
    try:
        with seeded_globals(0), ignoring(".*"):
            if isinstance(how, Container):
                _probe_container(step, how)
                return Verdict(step, how, {})
            return Verdict(step, how, _probe_step(_at_even_odds(step), how))
    except _Disagreement as disagreement:
        reason = str(disagreement)
    except Exception as error:  # the library no longer has what the plan reads
        reason = describe(error)
    return Verdict(step, None, {}, f"it disagrees with the installed library: {reason}", True)


def _clone(step: Any) -> Any:
    clone = object.__new__(type(step))
    vars(clone).update(vars(step))
    return clone


def _at_even_odds(step: Any) -> Any:
    clone = _clone(step)
    vars(clone).update(dict.fromkeys(vars(step).keys() & {"p", "prob", "probability"}, 0.6))
    return clone


def _same_draws(seed: int, ours: Callable[[], Any], theirs: Callable[[], Any]) -> tuple[Any, Any]:
    """Return both results from the same seed. The generators must end up alike."""
    seed_globals(seed)
    our_result, states = ours(), global_states()
    seed_globals(seed)
    their_result = theirs()
    if states != global_states():
        raise _Disagreement("other random numbers are drawn")
    return our_result, their_result


def _probe_container(step: Any, how: Container) -> None:
    """With steps in it that only write down their own names."""

    def marked(steps: Any, path: str) -> Any:
        if isinstance(steps, dict):
            return {name: marked(inner, f"{path}{name}.") for name, inner in steps.items()}
        if isinstance(steps, list | tuple | torch.nn.ModuleList):
            return [marked(inner, f"{path}{n}.") for n, inner in enumerate(steps)]
        return partial(add, f"{path} ")

    clone = _clone(step)
    vars(clone)[how.attribute] = marked(getattr(step, how.attribute), "")

    def ours() -> str:
        trace = ""
        for inner in how.choose(clone, GlobalDraws()):
            trace = inner(trace)
        return trace

    for seed in range(6):
        if len({*_same_draws(seed, ours, partial(clone, ""))}) > 1:
            raise _Disagreement("other steps are chosen")


def _pictures(step: Any, form: int, seeds: int) -> Iterator[tuple[int, Picture]]:
    """Yield a seed and a picture: wide and tall, in colour and in grey, and large enough."""
    sides = np.ravel(vars(step).get("size") or vars(step).get("kernel_size") or 0)
    side = max(int(sides.max()) + 5, 41)
    rng = np.random.default_rng(0)
    for seed in range(max(seeds, 3)):
        size = (side, side + 12) if seed % 3 == 0 else (2 * side + 1, side)
        planes = 1 if seed == 2 else 3
        pixels = rng.integers(9, 240, (planes, *size), np.uint8)
        picture = Picture(Source.of_planes(pixels), planes, form)
        if form % WRAPPED in (VALUES, ERASED):
            picture.table = _TABLES[planes]
        if form % WRAPPED == ERASED:
            picture.erase(Patch(1, 2, 3, 4, torch.zeros(1)))
        yield seed, picture


def _probe_step(step: Any, how: Step) -> dict[int, int]:
    forms: dict[int, int] = {}
    for form in how.forms:
        for seed, picture in _pictures(step, form, how.seeds):
            before = copy.copy(picture)
            before.steps = []
            try:
                plan = partial(how.plan, step, picture, GlobalDraws())
                _, theirs = _same_draws(seed, plan, partial(_original, step, before))
            except Unsupported:
                continue
            except _Refused:
                forms.pop(form, None)
                break
            _compare(render([picture])[0], theirs, how.tolerance)
            erased = picture.form % WRAPPED == ERASED
            forms[form] = form if erased else picture.form
    return forms


class _Refused(Exception):
    """The original raises on this form, and so is left to do that."""


def _original(step: Any, picture: Picture) -> Any:
    (given,) = render([picture])
    try:
        return step(given)
    except Exception:
        raise _Refused from None


def _compare(ours: Any, theirs: Any, tolerance: int) -> None:
    if isinstance(ours, Image.Image) and isinstance(theirs, Image.Image):
        ours, theirs = (torch.from_numpy(np.array(image)) for image in (ours, theirs))
    if type(ours) is not type(theirs) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise _Disagreement("the result has another type or shape")
    if (gap := (ours.double() - theirs.double()).abs().max().item()) > tolerance:
        raise _Disagreement(f"values differ by up to {gap:g}")
