"""Our JPEG decoder against libjpeg-turbo and Pillow."""

import io

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st

from dlexp.contracts import PlainScope
from dlexp.fields.images.decoder import BadImage
from dlexp.fields.images.pillow import PillowDecoder
from dlexp.fields.images.recipes import Recipe
from dlexp.fields.images.turbo import TurboDecoder
from dlexp.imaging.decode.jpeg.header import parse, tables
from dlexp.imaging.decode.jpeg.scan import decode
from dlexp.tally import Tally
from tests.support import noise

GUARD = 4096
RESTARTS = [{"restart_marker_blocks": count} for count in (1, 3, 20)]


def jpeg(width, height, coarseness=1, mode="RGB", **options):
    image = noise(-(-width // coarseness), -(-height // coarseness)).resize((width, height), 0)
    image.convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def window_of(data, choose):
    """The chosen window's pixels and the window, or None. It must stay inside its memory."""
    data, (frame, *rest) = np.frombuffer(data, np.uint8), tables()
    if not parse(data, frame, *rest) or (size := 3 * frame[0] * frame[1]) > 10**6:
        return None
    padded = 3 * (-(-frame[0] // 16) * 16) * (-(-frame[1] // 16) * 16)
    memory = np.full(size + padded + len(data) + 1024 + 2 * GUARD, 0xA5, np.uint8)
    left, top, right, bottom = window = np.array(choose(*frame[:2]))
    done = decode(data, frame, *rest, window, memory[GUARD:-GUARD])
    assert (memory[:GUARD] == 0xA5).all() and (memory[-GUARD:] == 0xA5).all()
    picture = memory[GUARD:][:size].reshape(3, frame[1], frame[0])
    part = np.s_[top:bottom, left:right]
    return (picture.transpose(1, 2, 0)[part], part) if done else None


@settings(max_examples=500)
@given(
    st.tuples(st.integers(16, 90), st.integers(16, 90), st.sampled_from([1, 5, 40])),
    st.sampled_from([("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0)]),
    st.sampled_from([5, 50, 96, 100]),
    st.booleans(),
    st.sampled_from([{}, {}, {"restart_marker_rows": 1}, *RESTARTS]),
    st.randoms(use_true_random=False),
)
def test_any_window_has_libjpegs_very_pixels(shape, kind, quality, optimize, restarts, rng):
    def choose(width, height):
        (left, right), (top, bottom) = (
            sorted(rng.sample(range(n + 1), 2)) for n in (width, height)
        )
        return left, top, right, bottom

    data = jpeg(
        *shape, kind[0], subsampling=kind[1], quality=quality, optimize=optimize, **restarts
    )
    pixels, part = window_of(data + rng.choice([b"", b"a camera's trailer", data]), choose)
    assert np.array_equal(pixels, simplejpeg.decode_jpeg(data)[part])


@pytest.mark.parametrize("kind", ["progressive", "keep_rgb"])
def test_other_kinds_go_to_libjpeg_and_are_counted(kind):
    ours, counts = outcome(TurboDecoder, data := jpeg(40, 40, **{kind: 1}))
    assert counts == {"passed_to_libjpeg": 1}
    assert np.array_equal(ours, outcome(PillowDecoder, data)[0])


def outcome(decoder, data):
    recipe = Recipe(train=False, resize=16, crop=16, normalise=False, seed=0)
    scope = PlainScope(0, Tally())
    try:
        return np.asarray(decoder(recipe, 10**6).sample(data, 0, scope), int), scope.tally.counts
    except BadImage:
        return None, {}


@settings(max_examples=1000)
@given(
    st.integers(0, 2), st.integers(0, 9999), st.binary(min_size=1, max_size=4), st.integers(0, 4)
)
def test_turbo_agrees_with_pillow_on_damaged_files(subsampling, at, junk, cut):
    data = jpeg(40, 56, subsampling=subsampling, restart_marker_blocks=at % 3)
    at %= len(data)
    data = data[:at] + junk + data[at + cut**4 :]
    window_of(data, lambda width, height: (0, 0, width, height))
    ours, theirs = outcome(TurboDecoder, data)[0], outcome(PillowDecoder, data)[0]
    assert (ours is None) == (theirs is None)
    assert ours is None or np.array_equal(ours, theirs)
