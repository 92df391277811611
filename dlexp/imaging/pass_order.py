"""Which of its two passes the installed Pillow's `resize` runs first. Its releases differ."""

from functools import cache

import numpy as np
from PIL import Image

from dlexp.imaging.codes import ACROSS_FIRST, DOWN_FIRST

_NEVER, _IF_VERY_TALL, _IF_MOSTLY_DOWN = range(3)


def pass_order(rule: int, width: int, height: int, new_width: int, new_height: int) -> int:
    """Return `ACROSS_FIRST` or `DOWN_FIRST`. This runs both as Python and compiled."""
    if rule == _IF_MOSTLY_DOWN and height - new_height > max(2 * (width - new_width), 0):
        return DOWN_FIRST
    if rule == _IF_VERY_TALL and height > 100 * width and new_height < height:
        return DOWN_FIRST
    return ACROSS_FIRST


def _goes_down_first(width: int, height: int) -> bool:
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width), np.uint8))
    size = (width + 3, height // 2)
    return picture.resize(size).tobytes() == picture.resize((width, size[1])).resize(size).tobytes()


@cache
def pillows_rule() -> int:
    if _goes_down_first(16, 64):
        return _IF_MOSTLY_DOWN
    return _IF_VERY_TALL if _goes_down_first(4, 500) else _NEVER
