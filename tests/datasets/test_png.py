"""Our PNG route against Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

import dlexp
from dlexp.fields.images.pillow import PillowDecoder
from dlexp.fields.images.turbo import TurboDecoder
from tests.datasets.test_jpeg import outcome
from tests.support import noise

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(width, height, kind, seed, colours=256, before=b"", after=b"", filters=5):
    """Random bytes under random filters, which Pillow's encoder would never choose."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 256, (height, 1 + width * CHANNELS[kind]), np.uint8)
    rows[:, 0] %= filters
    data = zlib.compress(rows.tobytes())
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, kind, 0, 0, 0))
    palette = chunk(b"PLTE", rng.bytes(3 * colours)) if kind == 3 else b""
    body = chunk(b"IDAT", data[:5]) + chunk(b"IDAT", data[5:])
    return b"\x89PNG\r\n\x1a\n" + head + palette + before + body + after + chunk(b"IEND", b"")


@given(st.integers(1, 60), st.integers(1, 60), st.sampled_from(list(CHANNELS)), st.integers(0, 99))
def test_every_filter_and_colour_type(width, height, kind, seed):
    ours, counts = outcome(TurboDecoder, data := png(width, height, kind, seed))
    assert not counts and np.array_equal(ours, outcome(PillowDecoder, data)[0])


def test_any_window():
    data, crop = png(50, 40, 6, 0), dlexp.compile(transforms.RandomCrop((7, 9)))
    whole = np.array(Image.open(io.BytesIO(data)).convert("RGB"))
    windows = np.lib.stride_tricks.sliding_window_view(whole, (7, 9, 3))
    assert all((windows == np.array(crop(data))).all((3, 4, 5)).any() for _ in range(50))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"colours": 9},
        {"filters": 6},
        {"before": chunk(b"gAMA", b"\0")},
        {"before": chunk(b"iCCP", b"name\0\1")},
        {"before": chunk(b"tEXt", b"a\0b")[:-1] + b"?"},
        {"before": chunk(b"tRNS", b"\0\1")},
        {"before": chunk(b"acTL", bytes(8))},
        {"after": chunk(b"zTXt", b"a\0\1")},
        {"after": chunk(b"tEXt", b"a\0b") + chunk(b"IDAT", b"")},
    ],
)
def test_odd_files_are_read_or_refused_as_by_pillow(options):
    data = png(20, 20, 3, 0, **options)
    assert np.array_equal(outcome(TurboDecoder, data)[0], outcome(PillowDecoder, data)[0])


@settings(max_examples=500)
@given(st.sampled_from(list(CHANNELS)), st.integers(0, 9999), st.binary(min_size=1, max_size=3))
def test_damaged_files(kind, at, junk):
    data = png(9, 9, kind, 0, before=chunk(b"pHYs", bytes(9)))
    at %= len(data)
    data = data[:at] + junk + data[at + 1 :]
    assert np.array_equal(outcome(TurboDecoder, data)[0], outcome(PillowDecoder, data)[0])


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"save_all": True}])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_webp_goes_to_libwebp_unless_it_is_animated(options, mode):
    image, animated = noise(31, 23).convert(mode), "save_all" in options
    if mode == "RGBA":
        image.putalpha(noise(31, 23, 1).convert("L"))
    more = [noise(31, 23, 2)] if animated else []
    image.save(file := io.BytesIO(), "WEBP", append_images=more, **options)
    ours, counts = outcome(TurboDecoder, file.getvalue())
    assert counts == {"passed_to_pillow" if animated else "passed_to_libwebp": 1}
    assert np.array_equal(ours, outcome(PillowDecoder, file.getvalue())[0])
