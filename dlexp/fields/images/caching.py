"""What the decoded cache keeps of an image: all that comes out alike in every epoch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from dlexp.contracts import Bytes, Keeper, PlainScope, Rows, Scope, Task
from dlexp.errors import IncompatibleOptions
from dlexp.fields.images.source import ImageSource
from dlexp.imaging.inputs import InputImage
from dlexp.index import Array

Kept = tuple[Any, int]
"""A sample's pixels and label. The pixels are the whole picture, the recipe's crop, or `Fixed`."""


class KeptImages(Keeper):
    per_sample = True

    def __init__(self, source: ImageSource) -> None:
        if source.details["decoder"] == "torchvision":
            raise IncompatibleOptions("The decoded cache needs dataset.decoder=turbo or pillow.")
        self._source, decoder = source, source.decoder
        self._cropper = None
        """If the crop is the same in every epoch: the decoder without its last step."""
        if not source.transform and not decoder.recipe.train:
            unnormalised = replace(decoder.recipe, normalise=False)
            self._cropper = type(decoder)(unnormalised, decoder.max_pixels, decoder.pixel_range)

    def version(self) -> bytes | None:
        """A whole picture stays right under any transform, but a transform's result does not."""
        return self._source.transform.version if self._source.transform else None

    def keep(self, task: Task, data: Sequence[Bytes], scope: Scope) -> tuple[list[Kept], int]:
        source, apart = self._source, PlainScope(scope.epoch, scope.tally)
        labels = source.labels(np.arange(*task), [task], [data], scope.tally).tolist()
        files, kept, size = source.files(task, data), [], 0
        for sample, file in enumerate(files, task.start):
            with source.named(sample):
                kept.append(pixels := self._lasting(file, sample, apart))
            size += sum(v.nbytes for v, _ in pixels) if isinstance(pixels, list) else pixels.nbytes
        source.notice_depth(files, range(*task), scope.tally)
        return list(zip(kept, labels, strict=True)), size

    def _lasting(self, file: Bytes, sample: int, scope: Scope) -> Any:
        decoder, transform = self._source.decoder, self._source.transform
        if self._cropper:
            return np.require(self._cropper.sample(file, sample, scope), requirements=["C", "W"])
        picture = np.array(decoder.image(file, scope))
        if transform and not transform.own_code:
            return transform.fixed(InputImage.of_pixels(picture)) or picture
        return picture

    def finish(self, task: Task, kept: list[Kept], scope: Scope) -> Rows:
        pictures, labels = zip(*kept, strict=True)
        return self._source.each(task, pictures, np.array(labels, np.int64), self._rest, scope)

    def finish_all(self, tasks: Sequence[Task], kept: list[Kept], scope: Scope) -> Rows | None:
        ids = np.array([sample for start, stop in tasks for sample in range(start, stop)])
        pictures, labels = zip(*kept, strict=True)
        images = self._together(pictures, ids, scope)
        return images and {"id": ids, **images, "label": np.array(labels, np.int64)}

    def _together(self, kept: Sequence[Any], ids: Array, scope: Scope) -> Rows | None:
        """Return the images or views, if one call of the kernels makes them."""
        decoder, transform = self._source.decoder, self._source.transform
        if transform is None:
            if self._cropper:
                images = decoder.from_crops(kept, scope)
            else:
                images = decoder.from_all_pixels(kept, ids, scope)
            return None if images is None else {"image": images}
        fixed = [isinstance(one, list) for one in kept]
        if all(fixed):
            return transform.from_fixed(kept, scope)
        if any(fixed) or transform.own_code:
            return None
        return transform.in_place(map(InputImage.of_pixels, kept), ids.tolist(), scope)

    def _rest(self, kept: Any, sample: int, scope: Scope) -> Rows:
        decoder, transform = self._source.decoder, self._source.transform
        if rows := self._together([kept], np.array([sample]), scope):
            return rows
        if self._cropper:
            return {"image": decoder.from_crop(kept, scope)}
        if transform is None:
            return {"image": decoder.from_pixels(kept, sample, scope)}
        # `fromarray` copies RGB, so the transform cannot change what is kept.
        given = InputImage.of_pixels(kept) if transform.is_compiled else Image.fromarray(kept)
        return transform.one(given, sample, self._source.name(sample), scope)
