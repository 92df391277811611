"""A compiled transform: it walks the user's own objects, and plans the steps that it can."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from dlexp.imaging.sources import LikePillow, Source, open_all
from dlexp.imaging.support import why_no_kernels
from dlexp.runtime.user_code import call
from dlexp.transforms.draws import Draws, GlobalDraws
from dlexp.transforms.picture import BYTES, IMAGE, WRAPPED, Picture, Unsupported, render
from dlexp.transforms.probe import Verdict, probe
from dlexp.transforms.steps.registry import Container, Step

Call = Callable[[Any, Any], Any]
"""Runs a step as it is, on a value."""
_log = logging.getLogger("dlexp")
_GLOBAL, _PILLOW = GlobalDraws(), LikePillow()


class Line(NamedTuple):
    """One step, as the user is shown it."""

    depth: int
    name: str
    reason: str
    """Why it runs as it is. Empty if it is compiled."""
    is_container: bool = False


class Compiled:
    """Call it with a file's bytes, its path or a Pillow image. Print it to see what is compiled.

    It reads the original's steps and their settings at each call, so later changes to them hold.
    Attributes that it lacks are the original's.
    """

    def __init__(self, original: Any, opens_files: bool = True) -> None:
        """`original` is a transform, or a list or dict of them for several views."""
        vars(self).update(original=original, _opens_files=opens_files, _verdicts={})
        if cause := why_no_kernels():
            _log.warning(f"dlexp's kernels do not compile here, so nothing is compiled: {cause}")
        self.lines()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may have other libraries, and probes for itself."""
        return Compiled, (self.original, self._opens_files)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Set {name} on the original transform, which is `.original`.")

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != 1:  # such as an image with its boxes
            return self.original(*inputs, **named)
        (given,) = inputs
        if self._opens_files and isinstance(given, str | os.PathLike):
            given = Path(given).read_bytes()
        if self._opens_files and isinstance(given, bytes | bytearray | memoryview):
            given = memoryview(given).cast("B")
            given = _PILLOW.image(given) if why_no_kernels() else next(open_all([given], _PILLOW))
        return self.arrange(finish(self.plan(given, _GLOBAL)))

    @property
    def views(self) -> Sequence[Any]:
        if isinstance(self.original, dict):
            return list(self.original.values())
        return self.original if isinstance(self.original, list | tuple) else (self.original,)

    def arrange(self, views: list[Any]) -> Any:
        """Return one value for each view as the caller is to get them."""
        if isinstance(self.original, dict):
            return dict(zip(self.original, views, strict=True))
        return views if isinstance(self.original, list | tuple) else views[0]

    def plan(self, given: Any, draws: Draws, run_as_it_is: Call = call) -> list[Any]:
        """Return for each view a `Picture`, or the value that its last step gave."""
        views = self.views
        if len(views) == 1:
            start = Picture(given) if type(given) is Source else given
            return [self._walk(views[0], start, draws, run_as_it_is, False)]
        if type(given) is Source:
            starts = [Picture(given) for _ in views]
        elif first := Picture.of(given):
            starts = [Picture(first.source, first.planes, first.form, first.origin) for _ in views]
        else:
            starts = [given] * len(views)
        pairs = zip(views, starts, strict=True)
        return [self._walk(view, start, draws, run_as_it_is, True) for view, start in pairs]

    def _walk(self, step: Any, value: Any, draws: Draws, run_as_it_is: Call, shared: bool) -> Any:
        _, how, forms, _, _ = self._verdicts.get(id(step)) or self._verdict(step)
        if type(how) is Container:
            for inner in how.choose(step, draws):
                value = self._walk(inner, value, draws, run_as_it_is, shared)
            return value
        if type(how) is Step:
            picture = value if type(value) is Picture else _picture_for(value, forms)
            if picture and picture.form in forms:
                try:
                    how.plan(step, picture, draws)
                    return picture
                except Unsupported:
                    pass
        return run_as_it_is(step, _real(value, shared) if type(value) is Picture else value)

    def _verdict(self, step: Any) -> Verdict:
        if id(step) not in self._verdicts:
            if isinstance(step, Compiled) and not isinstance(step.original, list | tuple | dict):
                verdict = Verdict(step, Container(lambda it, _: [it.original], "original"), {})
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
        """Return what happens to an RGB picture, if unknown steps return the kind they get."""
        lines: list[Line] = []
        for view in self.views:
            self._describe(view, IMAGE, 0, lines)
        return lines

    def _describe(self, step: Any, form: int | None, depth: int, lines: list[Line]) -> int | None:
        """Add a step's lines, and return the form after it. Nothing is planned on None."""
        _, how, forms, reason, _ = self._verdict(step)
        if isinstance(how, Container):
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
    name = getattr(step, "func", step)  # of a `partial`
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
    """Copying a Pillow image is not free, so it is only done for a step that takes one."""
    return None if isinstance(value, Image.Image) and IMAGE not in forms else Picture.of(value)


def _real(picture: Picture, shared: bool) -> Any:
    """Render a picture for a step that runs as it is. Other views need a `shared` source again."""
    source = picture.source
    if picture.form == IMAGE and picture.planes == 3 and not picture.steps:
        if picture.origin is not None and picture.origin.mode == "RGB":
            return picture.origin
        if source.opener and source.data is not None and source.data[0] != 0xFF and not shared:
            return source.opener.image(source.data)  # with the metadata at the file's end too
    if shared and source.is_encoded:
        from dlexp.imaging.running import planes_of

        decoded = Source.of_planes(planes_of(source))
        source.instruction, source.memory = decoded.instruction, decoded.memory
    return render([picture])[0]


def finish(views: list[Any]) -> list[Any]:
    """Return the views with each `Picture` rendered. Those of one source share its decoding."""
    by_source: dict[int, list[int]] = {}
    for n, view in enumerate(views):
        if type(view) is Picture:
            by_source.setdefault(id(view.source), []).append(n)
    for numbers in by_source.values():
        for n, value in zip(numbers, render([views[n] for n in numbers]), strict=True):
            views[n] = value
    return views


def summary(lines: list[Line]) -> str:
    """Return one line that names the steps that are compiled, and those that are not."""
    steps = [line for line in lines if not line.is_container]
    parts = {
        "compiled": dict.fromkeys(step.name for step in steps if not step.reason),
        "as it is": dict.fromkeys(f"{step.name} ({step.reason})" for step in steps if step.reason),
    }
    return "; ".join(f"{title}: {', '.join(names)}" for title, names in parts.items() if names)
