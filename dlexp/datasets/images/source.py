"""The tasks of an image folder: one file each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from dlexp.contracts import Bytes, EncodedImages, PlainScope, Rows, Scope, Task
from dlexp.datasets.images.decoder import BadImage, Decoder
from dlexp.datasets.per_file import PerFile
from dlexp.errors import Impossible, SampleError, UsageError
from dlexp.index import Array
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.images.pillow import PillowDecoder


@dataclass(frozen=True)
class ImageSource(PerFile):
    decoder: Decoder
    transform: Callable[[Image.Image, str], Any] | None
    details: dict[str, str]
    sample_bytes: int | None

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
        return EncodedImages(
            self.index, self._render, None if self.transform else self.decoder.recipe
        )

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
            raise SampleError(f"Cannot decode {self.name(sample)}: {reason}.") from None

    def decode_all(
        self, tasks: Sequence[Task], data: Sequence[Sequence[Bytes]], scope: Scope
    ) -> Rows | None:
        if self.transform is not None:
            return None
        ids = np.array([sample for start, stop in tasks for sample in range(start, stop)])
        files = list(chain.from_iterable(map(self.files, tasks, data)))
        try:
            labels = self.labels(ids, tasks, data, scope.tally)
            return {"id": ids, "image": self.decoder.samples(files, ids, scope), "label": labels}
        except (BadImage, SampleError):
            return None

    def decode(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Rows:
        if task.stop - task.start > 1 and (rows := self.decode_all([task], [data], scope)):
            return rows
        labels = self.labels(np.arange(*task), [task], [data], scope.tally)
        return self._each(task, self.files(task, data), labels, self._whole, scope)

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
            raise Impossible("The decoded cache needs dataset.decoder=turbo or pillow.")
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
