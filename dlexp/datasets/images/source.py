"""The tasks of an image folder: one file each."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from dlexp.contracts import Bytes, EncodedImages, PlainScope, Read, Rows, Scope, Task, WholeFile
from dlexp.datasets.images.decoder import BadImage, Decoder
from dlexp.datasets.images.formats import DEEP_MODES, may_be_deep
from dlexp.datasets.per_file import PerFile
from dlexp.errors import IncompatibleOptions, SampleError, UsageError
from dlexp.index import Array
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.images.pillow import PillowDecoder

_DEEP = (
    "image(s) have 16-bit or float pixels. As in ImageFolder they are clipped to 0..255 and not "
    "scaled, which leaves most white or black. Convert them to 8 bits."
)


@dataclass(frozen=True)
class ImageSource(PerFile):
    decoder: Decoder
    transform: Callable[[Image.Image, str], Any] | None
    details: dict[str, str]
    sample_bytes: int | None
    max_file_bytes: float = math.inf

    def reads(self, task: Task) -> Sequence[Read]:
        """Nothing of a file that is too large. Decoding nothing then fails, and says why."""
        key, size = self.index.key(task.start), self.index.arrays["size"].item(task.start)
        return (WholeFile(key, 0, size) if size <= self.max_file_bytes else Read(key, 0, 0),)

    def check_size(self, sample: int) -> None:
        if (size := self.index.arrays["size"].item(sample)) > self.max_file_bytes:
            raise SampleError(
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
        with self._named(sample):
            return self.decoder.with_pillow(file)

    def _notice_depth(self, files: Sequence[Bytes], ids: Iterable[int], tally: Tally) -> None:
        """Call it once the files have been decoded."""
        for file, sample in zip(files, ids, strict=True):
            if may_be_deep(file) and self.decoder.header(file).mode in DEEP_MODES:
                tally.notice(_DEEP, sample, self.name(sample))

    def _render(self, picture: Image.Image, sample: int, epoch: int) -> Array:
        if self.transform is None:
            row = cast("PillowDecoder", self.decoder).finish(picture, sample, epoch)
        else:
            row = self.transform(picture, self.name(sample))
        return row[0].numpy()

    @contextmanager
    def _named(self, sample: int) -> Iterator[None]:
        try:
            yield
        except BadImage as reason:
            self.check_size(sample)
            raise SampleError(f"Cannot decode {self.name(sample)}: {reason}.") from None

    def decode_all(
        self, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], scope: Scope
    ) -> Rows | None:
        if self.transform is not None:
            return None
        ids = np.array([sample for start, stop in tasks for sample in range(start, stop)])
        files = list(chain.from_iterable(map(self.files, tasks, data)))
        try:
            images = self.decoder.samples(files, ids, scope)
            labels = self.labels(ids, tasks, data, scope.tally)
        except (BadImage, SampleError):
            return None
        self._notice_depth(files, ids.tolist(), scope.tally)
        return {"id": ids, "image": images, "label": labels}

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        if task.stop - task.start > 1 and (rows := self.decode_all([task], [data], scope)):
            return rows
        labels = self.labels(np.arange(*task), [task], [data], scope.tally)
        files = self.files(task, data)
        rows = self._each(task, files, labels, self._whole, scope)
        self._notice_depth(files, range(*task), scope.tally)
        return rows

    def _each(
        self,
        task: Task,
        inputs: Sequence[Any],
        labels: Array,
        make: Callable[..., Any],
        scope: Scope,
    ) -> Rows:
        own, images = scope if len(inputs) == 1 else PlainScope(scope.epoch, scope.tally), []
        for sample, given in enumerate(inputs, task.start):
            with self._named(sample):
                images.append(make(given, sample, own))
        if len(images) > 1:
            first = np.asarray(images[0])
            if any(image.shape != first.shape for image in images):
                raise UsageError(
                    f"dataset.transform gives several shapes, from {self.name(task.start)} on."
                )
            images = [
                np.concatenate(images, out=scope.empty("image", first.shape[1:], first.dtype))
            ]
        return {"id": np.arange(*task), "image": images[0], "label": labels}

    def _whole(self, file: Bytes, sample: int, scope: Scope) -> Any:
        if self.transform is None:
            return self.decoder.sample(file, sample, scope)
        return self._transformed(self.decoder.image(file, scope), sample, scope)

    def _transformed(self, picture: Image.Image, sample: int, scope: Scope) -> Any:
        assert self.transform is not None
        scope.tally.lap("decode")
        with scope.tally.own_code("transform"):
            return self.transform(picture, self.name(sample))

    def keeper(self) -> "_Keeper":
        if self.details["decoder"] == "torchvision":
            raise IncompatibleOptions("The decoded cache needs dataset.decoder=turbo or pillow.")
        if self.transform or (recipe := self.decoder.recipe).train:
            return _Keeper(self, None)
        cropper = type(self.decoder)(replace(recipe, normalise=False), self.decoder.max_pixels)
        return _Keeper(self, cropper)


_Kept = tuple[Array, int]
"""A sample's pixels and label."""


@dataclass(frozen=True)
class _Keeper:
    source: ImageSource
    cropper: Decoder | None
    """If the crop is the same in every epoch: the decoder without its last step."""

    per_sample = True

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[list[_Kept], int]:
        labels = self.source.labels(np.arange(*task), [task], [data], scope.tally).tolist()
        source, apart, kept = self.source, PlainScope(scope.epoch, scope.tally), []
        for sample, file in enumerate(source.files(task, data), task.start):
            with source._named(sample):
                if self.cropper:
                    made = self.cropper.sample(file, sample, apart)
                else:
                    made = source.decoder.image(file, apart)
            kept.append(np.require(made, requirements=["C", "W"]))
        source._notice_depth(source.files(task, data), range(*task), scope.tally)
        return list(zip(kept, labels, strict=True)), sum(array.nbytes for array in kept)

    def finish(self, task: Task, kept: list[_Kept], scope: Scope) -> Rows:
        pictures, labels = zip(*kept, strict=True)
        return self.source._each(task, pictures, np.array(labels, np.int64), self._rest, scope)

    def _rest(self, kept: Array, sample: int, scope: Scope) -> Any:
        if self.cropper:
            return self.source.decoder.from_crop(kept, scope)
        if self.source.transform is None:
            return self.source.decoder.from_pixels(kept, sample, scope)
        return self.source._transformed(Image.fromarray(kept), sample, scope)  # which copies RGB
