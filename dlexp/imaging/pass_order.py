"""Find out which of its two passes the installed Pillow's `resize` runs first.

Pillow's releases choose the order by different rules, and the order changes the rounding.
"""

from functools import cache

import numpy as np
from PIL import Image

from dlexp.imaging.ops import Arithmetic

_NEVER, _IF_VERY_TALL, _IF_MOSTLY_DOWN = range(3)
_ACROSS_FIRST = Arithmetic.ACROSS_FIRST  # looking a member up in its enum is slow on Python 3.11


def pass_order(width: int, height: int, new_width: int, new_height: int) -> Arithmetic:
    """Return the order of the passes with which Pillow resizes from one size to another."""
    rule = _when_down_goes_first()
    if rule == _IF_MOSTLY_DOWN:
        if height > new_height and height - new_height > 2 * (width - new_width):
            return Arithmetic.DOWN_FIRST
    elif rule == _IF_VERY_TALL and height > 100 * width and new_height < height:
        return Arithmetic.DOWN_FIRST
    return _ACROSS_FIRST


def _goes_down_first(width: int, height: int) -> bool:
    """Resize a random picture of this size, and tell from the result which pass came first."""
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width), np.uint8))
    size = (width + 3, height // 2)
    return picture.resize(size).tobytes() == picture.resize((width, size[1])).resize(size).tobytes()


@cache
def _when_down_goes_first() -> int:
    if _goes_down_first(16, 64):
        return _IF_MOSTLY_DOWN
    return _IF_VERY_TALL if _goes_down_first(4, 500) else _NEVER
