"""Open a sound or video file in memory with FFmpeg, through PyAV."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dlexp.contracts import Bytes
from dlexp.errors import Unsupported


@contextmanager
def open_media(data: Bytes, options: Mapping[str, str]) -> Iterator[Any]:
    """Yield PyAV's container, and turn FFmpeg's errors in the block into `ValueError`.

    FFmpeg gets no protocol, so a playlist cannot make it open other files or addresses.

    Args:
        data: The whole file.
        options: Further options for FFmpeg's demuxer.

    Example:
        with open_media(data, {}) as file:
            frame = next(file.decode(video=0))
    """
    import av

    if not len(data):
        raise ValueError("the file is empty")
    if data[:23] == b"version https://git-lfs":
        raise Unsupported("it is a Git LFS pointer. Fetch the file itself with `git lfs pull`")
    options = {**options, "protocol_whitelist": "none"}
    try:
        with av.open(
            io.BytesIO(data), "r", container_options=options, metadata_errors="ignore"
        ) as file:
            yield file
    except av.FFmpegError as error:
        raise ValueError(f"FFmpeg cannot read it ({error.strerror})") from None
