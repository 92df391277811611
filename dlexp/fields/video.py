"""The kind `video`: a clip's first frames, rotated upright, and all resized and cropped alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from dlexp.contracts import Batch, Bytes, PlainScope, Rows, Scope
from dlexp.errors import Unsupported, require
from dlexp.fields.base import Kind, Setting, as_bytes
from dlexp.fields.ffmpeg import open_media
from dlexp.fields.images.decoder import BadImage
from dlexp.index import Array
from dlexp.tally import Tally

# Without this list, FFmpeg would also render text files and still pictures as video.
_CONTAINERS = (
    "mov,mp4,matroska,webm,avi,mpeg,mpegts,ogg,flv,gif,apng,asf,mxf,dv,nut,ivf,rm,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo"
)
_UNCONVERTIBLE_SPACES = {
    8: "YCgCo",
    10: "BT.2020 with constant luminance",
    11: "SMPTE 2085",
    12: "chromaticity-derived with non-constant luminance",
    13: "chromaticity-derived with constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
"""The colour spaces that FFmpeg's scaler refuses, by their number in ITU-T H.273."""
_SHORT = "clip(s) have too few frames, so their last one is repeated."
_NOT_SQUARE = (
    "clip(s) have pixels that are not square. As in FFmpeg, their frames keep the stored "
    "proportions, which a player would stretch."
)


@dataclass(slots=True)
class _Frame(PlainScope):
    """A `Scope` that allocates one frame of a clip, so that a decoder writes straight into it."""

    memory: Any = None

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        frame: Array = self.memory
        return frame


class Video(Kind):
    """Gives `NAME` as (batch, dataset.frames, 3, crop, crop)."""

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
            except (ValueError, BadImage, Unsupported) as error:
                raise self.bad(sample, error) from None
        return {self.name: clips}

    def _fill(self, clip: Array, data: Bytes, sample: int, scope: Scope) -> None:
        count, matrix = 0, None
        with open_media(data, {"format_whitelist": _CONTAINERS}) as file:
            stream = self._video_stream(file)
            if stream.sample_aspect_ratio not in (None, 0, 1):
                scope.tally.notice(_NOT_SQUARE, sample, self.setting.place(sample))
            # One reformatter serves all frames, because setting one up is slow.
            reformatter = self._av.video.reformatter.VideoReformatter()
            last = (self._frames - 1) * self._stride
            for frame in islice(file.decode(stream), 0, last + 1, self._stride):
                self._decoder.check_size(frame.width, frame.height)
                if not count:
                    matrix = _display_matrix(frame)
                pixels = _upright(self._rgb(frame, reformatter), matrix)
                own = _Frame(scope.epoch, scope.tally, memory=clip[count : count + 1])
                if (made := self._decoder.from_pixels(pixels, sample, own)) is not own.memory:
                    own.memory[...] = np.asarray(made)
                count += 1
        if not count:
            raise ValueError("it has no frames")
        if count < self._frames:
            clip[count:] = clip[count - 1]
            scope.tally.notice(_SHORT, sample, self.setting.place(sample))

    def _video_stream(self, file: Any) -> Any:
        """Return the first video stream that is no cover picture, ready to decode."""
        cover = self._av.stream.Disposition.attached_pic
        streams = [stream for stream in file.streams.video if not stream.disposition & cover]
        if not streams:
            if file.streams.audio:
                raise Unsupported(
                    f"it has sound and no video. To read the sound, set "
                    f"dataset.fields.audio={self.sources[0]}:audio"
                )
            raise ValueError("it has no video")
        if (codec := streams[0].codec_context) is None:
            raise Unsupported("FFmpeg has no decoder for its video")
        self._decoder.check_size(codec.width, codec.height)
        codec.thread_count = 1  # the loader already has a thread for each core
        return streams[0]

    def _rgb(self, frame: Any, reformatter: Any) -> Array:
        try:
            pixels: Array = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        except self._av.FFmpegError:
            if (space := _UNCONVERTIBLE_SPACES.get(int(frame.colorspace))) is None:
                raise
            raise Unsupported(
                f"its colour space is {space}, which FFmpeg's scaler cannot turn into RGB. "
                "Convert the clip to BT.709 first, such as with FFmpeg's zscale filter"
            ) from None
        return pixels

    def collate(self, batch: Batch, tally: Tally) -> None:
        tally.amounts["frames"] += len(batch["id"]) * self._frames


def _display_matrix(frame: Any) -> list[int] | None:
    """Return [a, b, c, d], by which a player shows the pixel (x, y) at (ax + cy, bx + dy)."""
    # `frame.side_data` would form a reference cycle, and keep the frame until the next collection.
    from av.sidedata.sidedata import SideDataContainer

    stored = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if stored is None:
        return None
    matrix: list[int] = np.frombuffer(bytes(stored), np.int32)[[0, 1, 3, 4]].tolist()
    return matrix


def _upright(pixels: Array, matrix: list[int] | None) -> Array:
    """Turn and mirror a frame as the `ffmpeg` command does."""
    if matrix is None:
        return pixels
    a, b, c, d = matrix
    clockwise = round(math.degrees(math.atan2(b, a)))
    if clockwise % 90:  # the frame keeps its size, and its corners turn black
        return np.asarray(Image.fromarray(pixels).rotate(-clockwise, Image.Resampling.BILINEAR))
    across, down = a, d
    if clockwise % 180:
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
