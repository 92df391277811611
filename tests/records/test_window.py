"""The usual shuffle window follows the decoded size of clips, which their files do not show."""

import numpy as np
import pytest
import soundfile

import dlexp
from tests.records.support import encoded, write_tar


@pytest.mark.parametrize(
    ("seconds", "more", "window"),
    [
        (1, [], 152),
        (30, [], 13),  # 5.8 MB each, and two windows share 160 MB
        (30, ["dataset.max_seconds=1"], 152),
        (30, ["sampler.window=20"], 20),
    ],
)
def test_long_clips_get_a_shorter_window(seconds, more, window):
    silence = np.zeros(48_000 * seconds, np.int16)
    clip = encoded(lambda file: soundfile.write(file, silence, 48_000, format="FLAC"))
    write_tar("a.tar", {"0.flac": b"damaged"} | {f"{n}.flac": clip for n in range(1, 5)})
    words = ["dataset=records", "dataset.path=a.tar", "sampler=shuffle", "loader=pipeline"]
    with dlexp.batches([*words, *more]) as batches:
        assert batches._opened.input.work.window == window
