"""Clips arrive as a player shows them, or are refused with the cause."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from dlexp.errors import Unsupported
from tests.fields.test_audio import by_ffmpeg
from tests.records.support import rows

PICTURE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
WHOLE = ["dataset.resize=16", "dataset.crop=16", "dataset.dtype=uint8", "dataset.frames=2"]


def write_clip(name, prepare, pixels=PICTURE, codec="png", pixel_format="rgb24"):
    with av.open(out := io.BytesIO(), "w", format="mov") as file:
        stream = file.add_stream(codec, rate=5)
        stream.height, stream.width, stream.pix_fmt = *pixels.shape[:2], pixel_format
        prepare(stream)
        for _ in range(2):
            file.mux(
                stream.encode(av.VideoFrame.from_ndarray(pixels).reformat(format=pixel_format))
            )
        file.mux(stream.encode(None))
    Path(name).write_bytes(out.getvalue())


def frames(name, *words):
    (row,) = rows(f"dataset.path={name}", *WHOLE, *words)
    return row["mov"].permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("decoder", ["pillow", "turbo"])
def test_every_display_matrix_is_applied_before_the_crop(turns, mirrored, decoder, caplog):
    stored = np.concatenate([PICTURE, PICTURE[:, :8] // 2], axis=1)
    write_clip("a.mov", lambda s: s.set_display_rotation(90 * turns, hflip=mirrored), stored)
    shown = np.rot90(stored, turns)[:, ::-1] if mirrored else np.rot90(stored, turns)
    centre = shown[4:20] if turns % 2 else shown[:, 4:20]
    assert np.array_equal(frames("a.mov", f"dataset.decoder={decoder}"), [centre] * 2)
    assert not caplog.text


def test_an_odd_angle_turns_the_picture_within_its_frame():
    right_half = np.zeros((16, 16, 3), np.uint8)
    right_half[:, 8:] = 255
    write_clip("a.mov", lambda stream: stream.set_display_rotation(45), right_half)
    grey = frames("a.mov")[0, ..., 0]
    assert [grey[2, 6], grey[13, 9], grey[0, 15]] == [255, 0, 0]


@pytest.mark.parametrize(("number", "name"), [(8, "YCgCo"), (10, "BT.2020 with constant")])
def test_a_colour_space_that_ffmpeg_cannot_convert_is_named(number, name):
    def tag(stream):
        stream.codec_context.colorspace = number

    write_clip("a.mov", tag, codec="libx264", pixel_format="yuv420p")
    with pytest.raises(Unsupported, match=rf"a\.mov: its colour space is {name}"):
        frames("a.mov")


def test_pixels_that_are_not_square_are_told(caplog):
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    write_clip("a.mov", stretch)
    assert np.array_equal(frames("a.mov")[0], PICTURE) and "not square" in caplog.text


def test_sound_in_a_video_container_is_read_by_the_advised_key():
    Path("a.webm").write_bytes(by_ffmpeg("webm", "libopus"))
    with pytest.raises(Unsupported, match="sound and no video") as caught:
        rows("dataset.path=a.webm")
    (row,) = rows("dataset.path=a.webm", str(caught.value).split()[-1].rstrip("."))
    assert row["audio_length"] / row["audio_rate"] == pytest.approx(0.75, abs=0.01)
