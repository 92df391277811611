"""`Compiled`, which walks the user's own transform objects and plans every step that it can."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from dlexp.imaging import backend
from dlexp.imaging.inputs import InputImage, Opener
from dlexp.imaging.support import why_no_kernels
from dlexp.runtime.user_code import call
from dlexp.transforms.draws import Draws, GlobalDraws
from dlexp.transforms.picture import BYTES, IMAGE, WRAPPED, Picture, Unsupported, render
from dlexp.transforms.probe import Verdict, probe
from dlexp.transforms.steps.registry import ContainerRule, StepRule

Call = Callable[[Any, Any], Any]
"""A function that takes a step and a value, and runs the step on the value without compiling it."""
_log = logging.getLogger("dlexp")
_GLOBAL, _PILLOW = GlobalDraws(), Opener()


class Line(NamedTuple):
    """One step in the printed description of a compiled transform."""

    depth: int
    name: str
    reason: str
    """The reason why the step runs as it is, or an empty string if the step is compiled."""
    is_container: bool = False


class Compiled:
    """A compiled transform, which takes a file's bytes, its path or a Pillow image.

    Printing it shows which steps are compiled. It reads the steps and settings of the original at
    each call, so later changes to them take effect. Attributes that it lacks are read from the
    original.

    Args:
        original: A transform, or a list or dict of transforms for several views.
        opens_files: Whether strings and bytes are opened as image files. If False, they are passed
            to the first step unchanged.

    Example:
        tensor = Compiled(v2.Compose([v2.CenterCrop(224), v2.ToImage()]))("cat.jpg")
    """

    def __init__(self, original: Any, opens_files: bool = True) -> None:
        vars(self).update(original=original, _opens_files=opens_files, _verdicts={})
        if cause := why_no_kernels():
            _log.warning(f"dlexp's kernels do not compile here, so nothing is compiled: {cause}")
        self.lines()

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the verdicts behind, since another process may have other library versions."""
        return Compiled, (self.original, self._opens_files)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Set {name} on the original transform, which is `.original`.")

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != 1:  # for example, an image with its bounding boxes
            return self.original(*inputs, **named)
        (given,) = inputs
        if self._opens_files and isinstance(given, str | os.PathLike):
            given = Path(given).read_bytes()
        if self._opens_files and isinstance(given, bytes | bytearray | memoryview):
            given = memoryview(given).cast("B")
            if why_no_kernels():
                given = _PILLOW.image(given)
            else:
                given = next(backend.current().open([given], _PILLOW))
        return self.arrange(finish(self.plan(given, _GLOBAL)))

    @property
    def views(self) -> Sequence[Any]:
        if isinstance(self.original, dict):
            return list(self.original.values())
        return self.original if isinstance(self.original, list | tuple) else (self.original,)

    def arrange(self, views: list[Any]) -> Any:
        """Arrange the values of the views as the original is: in a dict, in a list or alone."""
        if isinstance(self.original, dict):
            return dict(zip(self.original, views, strict=True))
        return views if isinstance(self.original, list | tuple) else views[0]

    def plan(self, given: Any, draws: Draws, run_as_it_is: Call = call) -> list[Any]:
        """Plan every view of one sample. Return a `Picture` for each, or its last step's result.

        Args:
            given: An `InputImage`, or any value that the original transform takes.
            draws: The source of random numbers for the compiled steps.
            run_as_it_is: Runs each step that has no plan.

        Example:
            views = finish(compiled.plan(image, GlobalDraws()))
        """
        views = self.views
        if len(views) == 1:
            start = Picture(given) if type(given) is InputImage else given
            return [self._walk(views[0], start, draws, run_as_it_is, False)]
        if type(given) is InputImage:
            starts = [Picture(given) for _ in views]
        elif first := Picture.of(given):
            starts = [Picture(first.input, first.planes, first.form, first.origin) for _ in views]
        else:
            starts = [given] * len(views)
        pairs = zip(views, starts, strict=True)
        return [self._walk(view, start, draws, run_as_it_is, True) for view, start in pairs]

    def _walk(self, step: Any, value: Any, draws: Draws, run_as_it_is: Call, shared: bool) -> Any:
        """Plan or run one step on a value. `shared` says that other views use the same input."""
        _, how, forms, _, _ = self._verdicts.get(id(step)) or self._verdict(step)
        if type(how) is ContainerRule:
            for inner in how.choose(step, draws):
                value = self._walk(inner, value, draws, run_as_it_is, shared)
            return value
        if type(how) is StepRule:
            picture = value if type(value) is Picture else _picture_for(value, forms)
            if picture and picture.form in forms:
                try:
                    how.plan(step, picture, draws)
                    return picture
                except Unsupported:
                    pass
        return run_as_it_is(step, _real(value, shared) if type(value) is Picture else value)

    def _verdict(self, step: Any) -> Verdict:
        """Return how a step is to run, and probe the step if it has not been seen before."""
        if id(step) not in self._verdicts:
            if isinstance(step, Compiled) and not isinstance(step.original, list | tuple | dict):
                verdict = Verdict(step, ContainerRule(lambda it, _: [it.original], "original"), {})
            elif why_no_kernels():
                verdict = Verdict(step, None, {}, "the kernels do not compile here")
            else:
                verdict = probe(step)
            if verdict.disagrees:
                _log.warning(
                    f"dlexp.compile leaves {_name(step)} as it is, since {verdict.reason}."
                )
            self._verdicts[id(step)] = verdict
        found: Verdict = self._verdicts[id(step)]
        return found

    def lines(self) -> list[Line]:
        """Describe what happens to an RGB picture, with one line for each step.

        The description assumes that an unknown step returns the same kind of value that it takes.
        """
        lines: list[Line] = []
        for view in self.views:
            self._describe(view, IMAGE, 0, lines)
        return lines

    def _describe(self, step: Any, form: int | None, depth: int, lines: list[Line]) -> int | None:
        """Append the lines of a step, and return the form after it.

        A form of None stands for a value on which no step can be planned.
        """
        _, how, forms, reason, _ = self._verdict(step)
        if isinstance(how, ContainerRule):
            lines.append(Line(depth, _name(step), "", is_container=True))
            for inner in _leaves(getattr(step, how.attribute)):
                form = self._describe(inner, form, depth + 1, lines)
            return form
        if form is not None and form in forms:
            lines.append(Line(depth, _name(step), ""))
            return forms[form]
        if not reason:
            elsewhere = "on this kind of tensor" if form != IMAGE else "on a Pillow image"
            reason = f"not compiled {elsewhere if forms else 'with these settings'}"
        lines.append(Line(depth, _name(step), reason))
        return form if form is not None and form % WRAPPED in (IMAGE, BYTES) else None

    def __repr__(self) -> str:
        shown = ["dlexp.compile("]
        for depth, name, reason, is_container in self.lines():
            state = f"runs as it is: {reason}" if reason else "compiled"
            shown.append(
                f"{'  ' * (depth + 1) + name:<40}  {'' if is_container else state}".rstrip()
            )
        return "\n".join([*shown, ")"])


def _name(step: Any) -> str:
    name = getattr(step, "func", step)  # unwrap a `functools.partial`
    if type(step).__name__ == "AugmentOp":
        return str(step.name)
    return str(getattr(name, "__name__", type(name).__name__))


def _leaves(steps: Any) -> Iterator[Any]:
    if isinstance(steps, dict | list | tuple | torch.nn.ModuleList):
        for inner in steps.values() if isinstance(steps, dict) else steps:
            yield from _leaves(inner)
    else:
        yield steps


def _picture_for(value: Any, forms: dict[int, int]) -> Picture | None:
    """Start a picture from a value. A Pillow image is copied only if the step can take it."""
    return None if isinstance(value, Image.Image) and IMAGE not in forms else Picture.of(value)


def _real(picture: Picture, shared: bool) -> Any:
    """Render a picture for a step that runs as it is.

    If the input is `shared` with other views, its decoded pixels are kept for them.
    """
    image = picture.input
    if picture.form == IMAGE and picture.planes == 3 and not picture.operations:
        if picture.origin is not None and picture.origin.mode == "RGB":
            return picture.origin
        if image.opener and image.data is not None and image.data[0] != 0xFF and not shared:
            # Unlike a JPEG, such a file may have metadata after its pixels, which Pillow reads.
            return image.opener.image(image.data)
    if shared and image.pixels is None:
        image.pixels, image.planar = backend.decode_planes(image), True
    return render([picture])[0]


def finish(views: list[Any]) -> list[Any]:
    """Render the pictures among the views of one sample, and leave the other values as they are."""
    pictures = [view for view in views if type(view) is Picture]
    rendered = iter(render(pictures) if pictures else ())
    return [next(rendered) if type(view) is Picture else view for view in views]


def summary(lines: list[Line]) -> str:
    """Return one line that names the steps that are compiled, and those that are not."""
    steps = [line for line in lines if not line.is_container]
    parts = {
        "compiled": dict.fromkeys(step.name for step in steps if not step.reason),
        "as it is": dict.fromkeys(f"{step.name} ({step.reason})" for step in steps if step.reason),
    }
    return "; ".join(f"{title}: {', '.join(names)}" for title, names in parts.items() if names)
