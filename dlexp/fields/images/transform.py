"""A user's own transform in place of the recipe, compiled or as it is."""

import hashlib
import os
import pickle
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from dlexp.contracts import Rows, Scope
from dlexp.errors import DlexpError, IncompatibleOptions, UsageError, describe
from dlexp.fields.images.decoder import BadImage
from dlexp.fields.images.views import columns_of
from dlexp.imaging.sources import Source, address_of
from dlexp.index import Array
from dlexp.runtime.user_code import build, call
from dlexp.seeding import derive, drawing
from dlexp.tally import Tally
from dlexp.transforms.compiled import Compiled, finish, summary
from dlexp.transforms.draws import GlobalDraws, SeededDraws
from dlexp.transforms.picture import BYTES, IMAGE, Picture, Table, render

Fixed = list[tuple[Array, Table | None]]
"""For each view of a transform that draws nothing: its grey levels, and their values."""
_ADVICE = (
    "The target is imported and called once, and must return the transform. For a function that "
    "itself takes the image, add dataset.transform._partial_=true."
)
_NUMPY_TYPES = {
    torch.uint8: np.uint8,
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}
_PROBE = np.zeros((601, 803, 3), np.uint8)


class _NotInKernels(Exception):
    """This sample needs a step that runs as it is."""


def _refuse(step: Any, value: Any) -> Any:
    raise _NotInKernels


class Transform:
    def __init__(self, config: Any, compile: bool = False, seed: int = 0) -> None:
        """`config` is one `_target_`, or a list of them. A target may return a list or dict."""
        if isinstance(config, list):
            made = [build(one, "dataset.transform", _ADVICE) for one in config]
        else:
            made = build(config, "dataset.transform", _ADVICE)
        views = made.values() if isinstance(made, dict) else made
        for view in views if isinstance(made, list | tuple | dict) and made else [made]:
            if not callable(view):
                kind = type(view).__name__
                raise UsageError(
                    f"dataset.transform gave a {kind}, which cannot be called on an image."
                )
        self._made, self._seed = made, seed
        self._compiled = made if isinstance(made, Compiled) else Compiled(made) if compile else None
        self.follow_changes()

    def follow_changes(self) -> None:
        """Find out what the transform consists of now. A trainer may change it between passes."""
        lines = self._compiled.lines() if self._compiled else []
        self.details = {"transform": summary(lines) if lines else "as it is"}
        self.is_compiled = any(not (line.reason or line.is_container) for line in lines)
        self.own_code = not self.is_compiled or any(line.reason for line in lines)
        """Whether any of it runs as it is."""
        self.version: bytes | None = None
        """If it draws nothing, so that `fixed` may keep its results: a digest of its settings."""
        if not self.own_code and self._plan_without_draws(Source.of_pixels(_PROBE)) is not None:
            self.version = _digest(self._made)

    def _drawing(self, sample: int, epoch: int) -> AbstractContextManager[None]:
        return drawing(derive(self._seed, epoch, sample))

    def __call__(self, image: Image.Image, key: str, sample: int, epoch: int) -> torch.Tensor:
        """Return the one row of a transform that is not compiled, for a loader of its own."""
        with self._drawing(sample, epoch):
            rows = self._guarded(partial(self._as_it_is, image), key)
        if "image" not in rows:
            raise IncompatibleOptions(
                "This loader takes one view of an image. Use loader=pipeline."
            )
        row: torch.Tensor = rows["image"]
        return row

    def one(self, given: Image.Image | Source, sample: int, key: str, scope: Scope) -> Rows:
        """Return one sample's row of each view. A compiled transform takes a `Source`."""
        with self._drawing(sample, scope.epoch):
            return self._guarded(partial(self._apply, given, scope), key)

    def _apply(self, given: Image.Image | Source, scope: Scope) -> Any:
        if isinstance(given, Image.Image):
            return _timed(scope.tally, Transform._as_it_is, self, given)
        assert self._compiled
        views = self._compiled.plan(given, GlobalDraws(), partial(_timed, scope.tally, call))
        return self._compiled.arrange(finish(views))

    def _as_it_is(self, image: Image.Image) -> Any:
        if isinstance(self._made, dict):
            return {name: call(view, image) for name, view in self._made.items()}
        if isinstance(self._made, list | tuple):
            return [call(view, image) for view in self._made]
        return call(self._made, image)

    def _guarded(self, apply: Any, key: str) -> Rows:
        """The transform's errors are the code's, and never skipped."""
        try:
            result = apply()
        except BadImage:
            raise
        except Exception as error:
            raise DlexpError(f"dataset.transform failed on {key}: {describe(error)}") from error
        return {name: _row(view, key) for name, view in columns_of(result).items()}

    def in_place(self, sources: Iterable[Source], ids: Iterable[int], scope: Scope) -> Rows | None:
        """Return the samples' rows, made by the kernels alone in the scope's memory, or None."""
        from dlexp.imaging.running import in_groups

        assert self._compiled
        plan = self._compiled.plan
        draws = (SeededDraws(derive(self._seed, scope.epoch, sample)) for sample in ids)
        writer = _Writer(self._compiled, scope)
        try:
            for group in in_groups(sources):
                writer.write([plan(one, next(draws), _refuse) for one in group])
        except (_NotInKernels, ValueError, RuntimeError):  # `one` then says what is wrong
            return None
        return writer.columns

    def fixed(self, source: Source) -> Fixed | None:
        """Return what the decoded cache keeps, if the sample comes out alike in every epoch."""
        pictures = self._plan_without_draws(source) if self.version else None
        if pictures is None:
            return None
        tables = [picture.table for picture in pictures]
        for picture in pictures:
            picture.form, picture.table = BYTES, None
        return list(zip([view.numpy() for view in render(pictures)], tables, strict=True))

    def _plan_without_draws(self, source: Source) -> list[Picture] | None:
        assert self._compiled
        try:
            pictures = self._compiled.plan(source, draws := SeededDraws(0), _refuse)
        except (_NotInKernels, ValueError, RuntimeError):
            return None
        tensors = all(view.form != IMAGE and view.dtype in _NUMPY_TYPES for view in pictures)
        return pictures if draws.unused and tensors else None

    def from_fixed(self, samples: Iterable[Fixed], scope: Scope) -> Rows | None:
        """Return the rows of what `fixed` gave, or None if they differ in shape."""
        assert self._compiled
        writer = _Writer(self._compiled, scope)
        try:
            writer.write([[_picture_of(*view) for view in views] for views in samples])
        except _NotInKernels:
            return None
        return writer.columns


def _digest(made: Any) -> bytes:
    try:
        return hashlib.sha256(pickle.dumps(made)).digest()
    except Exception:  # it may then have changed at any time
        return os.urandom(32)


def _picture_of(levels: Array, table: Table | None) -> Picture:
    picture = Picture(Source.of_planes(levels), len(levels), BYTES)
    picture.table = table
    return picture


class _Writer:
    """Renders sample after sample into the rows of one scope's columns."""

    def __init__(self, compiled: Compiled, scope: Scope) -> None:
        self._compiled, self._scope = compiled, scope
        self.columns: Rows = {}
        self._places: list[tuple[Array, int, Any]] = []
        """For each view: its column, that one's address, and a row's shape and dtype."""
        self._row = 0

    def _allocate(self, views: list[Picture]) -> None:
        for name, view in columns_of(self._compiled.arrange(views)).items():
            if view.form == IMAGE or view.dtype not in _NUMPY_TYPES:
                raise _NotInKernels
            self.columns[name] = self._scope.empty(name, view.shape, _NUMPY_TYPES[view.dtype])
            column = self.columns[name]
            self._places.append((column, address_of(column), (view.shape, view.dtype)))

    def write(self, samples: list[list[Picture]]) -> None:
        from dlexp.imaging.running import run

        if not self._places:
            self._allocate(samples[0])
        numbers: list[float] = []
        sources: list[Source] = []
        erased = []
        for views in samples:
            for view, (column, address, kind) in zip(views, self._places, strict=True):
                if (view.shape, view.dtype) != kind or view.form == IMAGE:
                    raise _NotInKernels
                if not sources or view.source is not sources[-1]:
                    sources.append(view.source)
                    numbers += view.source.instruction
                numbers += view.instructions(address + self._row * column.strides[0], True)
                if view.patches:
                    erased.append((view, column[self._row]))
            self._row += 1
        run(numbers, sources)
        for view, row in erased:
            view.patch(torch.from_numpy(row))


def _timed(tally: Tally, run: Any, step: Any, value: Any) -> Any:
    tally.lap("decode")
    with tally.own_code("transform"):
        return run(step, value)


def _row(view: Any, key: str) -> torch.Tensor:
    if isinstance(view, np.ndarray):
        view = torch.from_numpy(np.require(view, requirements=["C", "W"]))
    if not isinstance(view, torch.Tensor):
        raise UsageError(
            f"dataset.transform returned a {type(view).__name__} for {key}. It must return a "
            "tensor or array, or a list or dict of them: end it with ToTensor."
        )
    return view.detach().as_subclass(torch.Tensor)[None]
