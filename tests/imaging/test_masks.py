"""Masks and depth maps follow the geometry that a recipe draws for their picture."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from dlexp.contracts import PlainScope
from dlexp.fields.images.recipes import Recipe
from dlexp.fields.images.turbo import TurboDecoder
from dlexp.tally import Tally


@given(
    st.integers(1, 600), st.integers(1, 600), st.integers(1, 60), st.integers(0, 9), st.booleans()
)
@example(500, 375, 224, 32, False)  # the centre of one column falls exactly between two pixels
def test_a_mask_equals_pillows_nearest_filter(width, height, crop, margin, train):
    mask = np.arange(width * height, dtype=np.int32).reshape(height, width)
    recipe = Recipe(train, crop + margin, crop, normalise=False, seed=1)
    x, y, flip = view = recipe.view(width, height, epoch=2, sample=margin)
    image = Image.fromarray(mask).crop((x.start, y.start, x.start + x.length, y.start + y.length))
    image = image.resize((x.resized, y.resized), Image.Resampling.NEAREST)
    expected = np.array(image)[y.origin : y.origin + crop, x.origin : x.origin + crop]
    found = recipe.apply_nearest(mask, view, (width, height))
    assert np.array_equal(found, expected[:, ::-1] if flip else expected)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("crop", [64, 300])
def test_a_mask_is_aligned_with_the_decoded_picture(train, crop):
    """The picture's levels are its own coordinates, so each result shows where it came from."""
    rows, columns = coordinates = np.indices((200, 250), np.uint8)
    recipe = Recipe(train, crop + 8, crop, normalise=False, seed=4)
    decoder = TurboDecoder(recipe, 10**6)
    for sample in range(20):
        (seen,) = decoder.from_pixels(
            np.dstack([rows, columns, rows]), sample, PlainScope(3, Tally())
        )
        found = recipe.apply_nearest(coordinates, recipe.view(250, 200, 3, sample), (250, 200))
        offsets = found.astype(int) - seen[:2]
        assert np.abs(offsets).max() <= 1
        assert np.abs(offsets.mean((1, 2))).max() < 0.25


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int64, np.float16, np.float64])
def test_stored_values_are_kept(dtype):
    values = np.random.default_rng(0).integers(0, 60_000, (2, 30, 40)).astype(dtype)
    recipe = Recipe(True, 16, 16, normalise=True, seed=0)
    found = recipe.apply_nearest(values, recipe.view(40, 30, 0, 0), (40, 30))
    assert (found.shape, found.dtype) == ((2, 16, 16), dtype) and found.flags.c_contiguous
    assert np.isin(found, values).all()


def test_a_very_thin_mask_gives_its_centre():
    recipe, mask = Recipe(False, 256, 224, False, 0), np.arange(3_000_001)[None]
    found = recipe.apply_nearest(mask, recipe.view(3_000_001, 1, 0, 0), (3_000_001, 1))
    assert found.shape == (224, 224) and (found == 1_500_000).all()


def test_a_mask_of_another_size_is_refused():
    recipe = Recipe(False, 16, 16, False, 0)
    with pytest.raises(ValueError, match=r"\(40, 30\), but its picture is 30 high and 40 wide"):
        recipe.apply_nearest(np.zeros((40, 30)), recipe.view(40, 30, 0, 0), (40, 30))
