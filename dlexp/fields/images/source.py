"""The tasks of an image folder: one file each."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from dlexp.contracts import (
    Batching,
    Bytes,
    EncodedImages,
    PlainScope,
    Read,
    Rows,
    Scope,
    Task,
    WholeFile,
)
from dlexp.errors import SampleError, Unsupported, UsageError
from dlexp.fields.images.decoder import BadImage, Decoder
from dlexp.fields.images.depth import DEEP_MODES, SCALED, may_be_deep
from dlexp.formats.per_file import PerFile
from dlexp.imaging.inputs import InputImage
from dlexp.index import Array
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.fields.images.caching import KeptImages
    from dlexp.fields.images.pillow import PillowDecoder
    from dlexp.fields.images.transform import Transform

_PLANNING_SHARE = 0.05  # of a sample's time, in which a compiled transform holds the GIL


@dataclass(frozen=True)
class ImageSource(PerFile):
    decoder: Decoder
    transform: "Transform | None"
    details: dict[str, str]
    sample_bytes: int | None
    max_file_bytes: float = math.inf

    @property
    def own_code(self) -> bool:  # type: ignore[override]
        return self.transform is not None and self.transform.own_code

    def follow_changes(self) -> None:
        if self.transform:
            self.transform.follow_changes()

    @property
    def gil_share(self) -> float | None:  # type: ignore[override]
        if self.own_code:
            return None
        return self.decoder.gil_share + (_PLANNING_SHARE if self.transform else 0)

    @property
    def batching(self) -> Batching:  # type: ignore[override]
        from dlexp.fields.images.views import GatherViews

        return GatherViews()

    def reads(self, task: Task) -> Sequence[Read]:
        """Nothing of a file that is too large. Decoding nothing then fails, and says why."""
        key, size = self.index.key(task.start), self.index.arrays["size"].item(task.start)
        return (WholeFile(key, 0, size) if size <= self.max_file_bytes else Read(key, 0, 0),)

    def check_size(self, sample: int) -> None:
        if (size := self.index.arrays["size"].item(sample)) > self.max_file_bytes:
            raise Unsupported(
                f"{self.name(sample)} has {size / 1e6:,.1f} MB, over "
                f"dataset.max_file_mb={self.max_file_bytes / 1e6:g}."
            ) from None

    def files(self, task: Task, data: Sequence[Bytes]) -> Sequence[Bytes]:
        """The bytes of each of the task's images."""
        return data

    def labels(
        self, ids: Array, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], tally: Tally
    ) -> Array:
        """Of the tasks' samples, which are `ids`."""
        labels: Array = self.index.arrays["label"][ids]
        return labels

    def sample_labels(self) -> Array:
        return self.index.arrays["label"]

    def class_names(self) -> list[str] | None:
        return self.index.classes

    def name(self, sample: int) -> str:
        return self.index.key(sample)

    def encoded(self) -> EncodedImages:
        self.check_size(self._largest)  # a loader that reads for itself would not ask
        recipe = None if self.transform else self.decoder.recipe
        return EncodedImages(self.index, self._render, recipe, open=self._open)

    @cached_property
    def _largest(self) -> int:
        return int(self.index.arrays["size"].argmax())

    def _open(self, file: Bytes, sample: int) -> Image.Image:
        with self.named(sample):
            return self.decoder.with_pillow(file)

    def notice_depth(self, files: Sequence[Bytes], ids: Iterable[int], tally: Tally) -> None:
        """Call it once the files have been decoded."""
        if self.decoder.pixel_range:
            return
        for file, sample in zip(files, ids, strict=True):
            if may_be_deep(file) and self.decoder.header(file).mode in DEEP_MODES:
                tally.notice(SCALED, sample, self.name(sample))

    def _render(self, picture: Image.Image, sample: int, epoch: int) -> Array:
        if self.transform is None:
            row = cast("PillowDecoder", self.decoder).finish(picture, sample, epoch)
        else:
            row = self.transform(picture, self.name(sample), sample, epoch)
        return row[0].numpy()

    @contextmanager
    def named(self, sample: int) -> Iterator[None]:
        try:
            yield
        except BadImage as reason:
            self.check_size(sample)
            error_type = Unsupported if isinstance(reason, Unsupported) else SampleError
            raise error_type(f"Cannot decode {self.name(sample)}: {reason}.") from None

    def decode_all(
        self, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], scope: Scope
    ) -> Rows | None:
        if self.own_code:
            return None
        ids = np.array([sample for start, stop in tasks for sample in range(start, stop)])
        files = list(chain.from_iterable(map(self.files, tasks, data)))
        try:
            if self.transform is None:
                images: Rows | None = {"image": self.decoder.samples(files, ids, scope)}
            else:
                sources = self.decoder.sources(files, scope)
                images = self.transform.in_place(sources, ids.tolist(), scope)
            if images is None:
                return None
            labels = self.labels(ids, tasks, data, scope.tally)
        except (BadImage, SampleError):
            return None
        self.notice_depth(files, ids.tolist(), scope.tally)
        return {"id": ids, **images, "label": labels}

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        if task.stop - task.start > 1 or (self.transform and not self.own_code):
            counts = scope.tally.counts.copy()
            if rows := self.decode_all([task], [data], scope):
                return rows
            scope.tally.counts = counts
        labels = self.labels(np.arange(*task), [task], [data], scope.tally)
        files = self.files(task, data)
        rows = self.each(task, files, labels, self._whole, scope)
        self.notice_depth(files, range(*task), scope.tally)
        return rows

    def each(
        self,
        task: Task,
        inputs: Sequence[Any],
        labels: Array,
        make: Callable[[Any, int, Scope], Rows],
        scope: Scope,
    ) -> Rows:
        """Return the task's rows, where `make` gives each input's image or views."""
        own, made = scope if len(inputs) == 1 else PlainScope(scope.epoch, scope.tally), []
        for sample, given in enumerate(inputs, task.start):
            with self.named(sample):
                made.append(make(given, sample, own))
        images = made[0] if len(made) == 1 else self._joined(made, task, scope)
        return {"id": np.arange(*task), **images, "label": labels}

    def _joined(self, made: list[Rows], task: Task, scope: Scope) -> Rows:
        if len({tuple((name, row.shape) for name, row in rows.items()) for rows in made}) > 1:
            raise UsageError(
                f"dataset.transform gives several shapes, from {self.name(task.start)} on."
            )
        joined = {}
        for name, first in made[0].items():
            out = scope.empty(name, tuple(first.shape[1:]), np.asarray(first).dtype)
            joined[name] = np.concatenate([rows[name] for rows in made], out=out)
        return joined

    def _whole(self, file: Bytes, sample: int, scope: Scope) -> Rows:
        if self.transform is None:
            return {"image": self.decoder.sample(file, sample, scope)}
        given: Image.Image | InputImage
        if self.transform.is_compiled:
            (given,) = self.decoder.sources([file], scope)
        else:
            given = self.decoder.image(file, scope)
        return self.transform.one(given, sample, self.name(sample), scope)

    def keeper(self) -> "KeptImages":
        from dlexp.fields.images.caching import KeptImages

        return KeptImages(self)
