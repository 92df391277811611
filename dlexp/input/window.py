"""Shrink the usual shuffle window if decoded samples are far larger than their source assumed.

A window's rows must be counted before any is decoded, or ranks and resumed runs would shuffle
differently. But the size of a decoded clip is unknown until then. So a few samples are decoded at
the start, always the same ones.
"""

from contextlib import suppress
from statistics import fmean

import numpy as np

from dlexp.contracts import Source, Store
from dlexp.errors import SampleError

_SAMPLES = 8
_WINDOW_BYTES = 160e6
_TOLERANCE = 2  # a window stays as it is unless it is that many times too large


def fitted_window(source: Source, store: Store, usual: int) -> int:
    """Return `usual`, or fewer rows if that many decoded samples would be far over the budget.

    Args:
        source: A source whose `size_varies` is true, as in `fitted_window(source, store, 152)`.
        store: The store that the samples are read from.
        usual: The window that the source's guess of a sample's size allows.
    """
    blocks = source.blocks()
    ends = (blocks.stops - blocks.starts).cumsum()
    positions = np.unique((2 * np.arange(_SAMPLES) + 1) * ends[-1] // (2 * _SAMPLES))
    block = ends.searchsorted(positions, "right")
    sizes = []
    for sample in (blocks.stops[block] - (ends[block] - positions)).tolist():
        (task,) = source.split(sample, sample + 1)
        with suppress(SampleError):  # the loader reports or skips a bad sample when it is due
            sizes.append(source.decoded_bytes(task, [store.read(r) for r in source.reads(task)]))
    if not sizes or usual * fmean(sizes) <= _TOLERANCE * _WINDOW_BYTES:
        return usual
    # The next window fills while one is delivered, so each gets half of the budget.
    return max(int(_WINDOW_BYTES / 2 / fmean(sizes)), 2)
