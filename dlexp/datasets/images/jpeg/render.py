"""Several files to their rows of a batch, in one call."""

import numpy as np

from dlexp.datasets.images import recipes
from dlexp.datasets.images.jpeg.header import AC, HEIGHT, TABLE, WIDTH, parse
from dlexp.datasets.images.jpeg.scan import decode
from dlexp.datasets.images.jpeg.vectors import to_rgb
from dlexp.datasets.images.resample import reach, resample
from dlexp.hashing import scramble
from dlexp.index import Array
from dlexp.native import compiled, compiled_with

AT_ONCE = 32
"""numba compiles anew for each length of a tuple, so there is one."""
_geometry = compiled(recipes.geometry)


@compiled
def tables() -> tuple[Array, Array, Array]:
    return np.empty(AC + 3, np.int64), np.empty((4, 64), np.int16), np.empty((4, TABLE), np.int32)


@compiled_with(recipes.geometry, scramble, resample, parse, decode, to_rgb)
def render(
    files: tuple[Array, ...],
    ids: Array,
    recipe: tuple[int, int, int, int, int],
    max_pixels: int,
    affine: Array,
    scratch: Array,
    out: Array,
) -> int:
    """Decode, crop, resize and normalise each file into its row of `out`.

    Return a bit for each file that was declined. `scratch` is the calling thread's own.
    """
    frame, quantisers, huffman = tables()
    declined = 0
    for n in range(len(out)):
        usual = parse(files[n], frame, quantisers, huffman)
        width, height = frame[WIDTH], frame[HEIGHT]
        if usual and width * height <= max_pixels:
            across, down, flip = _geometry(recipe, ids[n], width, height)
            (left, right), (top, bottom) = reach(across, recipe[2]), reach(down, recipe[2])
            window = np.array([left, top, right, bottom])
            if decode(files[n], frame, quantisers, huffman, window, scratch):
                pixels = scratch[: 3 * width * height].reshape((height, width, 3))
                resample(pixels, across, down, flip, affine, out[n])
                continue
        declined |= 1 << n
    return declined
