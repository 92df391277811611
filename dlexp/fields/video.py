"""A clip's first `dataset.frames` frames, each through the images' recipe with the same crop."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from dlexp.contracts import Batch, PlainScope, Rows, Scope
from dlexp.errors import require
from dlexp.fields.base import Kind, Setting, as_bytes
from dlexp.fields.images.decoder import BadImage
from dlexp.index import Array
from dlexp.tally import Tally

# FFmpeg would also take a playlist, and then open the files and addresses in it.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,ogg,flv,gif"
_SHORT = "clip(s) have too few frames, so their last one is repeated."
_ROTATED = "clip(s) are marked as rotated. Their frames are given as stored, as PyAV gives them."


@dataclass(slots=True)
class _Frame(PlainScope):
    """A scope whose memory is one frame of a clip."""

    memory: Any = None

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        frame: Array = self.memory
        return frame


class Video(Kind):
    task_rows = 1

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        require("video", "av")
        import av

        options = setting.options.model_copy(update={"transform": None})
        self._av, self._frames, self._stride = av, options.frames, options.frame_stride
        self._decoder, _, self.details, size = options.open_decoder(setting.context)
        self._shape = (options.frames, 3, options.crop, options.crop)
        self._dtype = np.float32 if self._decoder.recipe.normalise else np.uint8
        self.sample_bytes = options.frames * (size or 0)

    def column(self, values: Sequence[Any], ids: Array, scope: Scope) -> Rows:
        clips = scope.empty(self.name, self._shape, self._dtype)
        for value, sample, clip in zip(values, ids.tolist(), clips, strict=True):
            try:
                self._fill(clip, as_bytes(value), sample, scope)
            except self._av.FFmpegError as error:
                raise self.bad(sample, str(error.strerror)) from None
            except (ValueError, BadImage) as error:
                raise self.bad(sample, str(error)) from None
        return {self.name: clips}

    def _fill(self, clip: Array, data: bytes | memoryview, sample: int, scope: Scope) -> None:
        count, limits = 0, {"format_whitelist": _CONTAINERS}
        with self._av.open(
            io.BytesIO(data), "r", container_options=limits, metadata_errors="ignore"
        ) as file:
            if not file.streams.video or (stream := file.streams.video[0]).codec_context is None:
                raise ValueError("it has no video that FFmpeg can decode")
            self._decoder.check_size(stream.codec_context.width, stream.codec_context.height)
            stream.codec_context.thread_count = 1  # the loader has a thread for each core
            to_rgb = self._av.video.reformatter.VideoReformatter()  # a frame's own is made anew
            last = (self._frames - 1) * self._stride
            for frame in islice(file.decode(stream), 0, last + 1, self._stride):
                pixels = to_rgb.reformat(frame, format="rgb24", threads=1).to_ndarray()
                own = _Frame(scope.epoch, scope.tally, memory=clip[count : count + 1])
                if (made := self._decoder.from_pixels(pixels, sample, own)) is not own.memory:
                    own.memory[...] = np.asarray(made)
                if not count and frame.rotation:
                    scope.tally.notice(_ROTATED, sample, self.setting.place(sample))
                count += 1
        if not count:
            raise ValueError("it has no frames")
        if count < self._frames:
            clip[count:] = clip[count - 1]
            scope.tally.notice(_SHORT, sample, self.setting.place(sample))

    def collate(self, batch: Batch, tally: Tally) -> None:
        tally.amounts["frames"] += len(batch["id"]) * self._frames
