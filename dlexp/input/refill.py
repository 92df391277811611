"""Choose samples to repeat, in place of batches that `on_error=skip` lost whole.

Ranks that exchange gradients hang unless all take as many steps.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dlexp.contracts import Ranges
from dlexp.index import Array
from dlexp.input.plan import ids_of


def stand_ins(
    pools: Sequence[Ranges], rows: int, bad: Array, to_ids: Callable[[Array], Array]
) -> Ranges | None:
    """The first `rows` rows that are not `bad`, from the first pool that has any.

    A pool with too few is gone through again. None if every row of every pool is bad.
    """
    for pool in pools:
        head = pool.cut(0, rows + len(bad))
        places = ids_of(head)
        runs = np.arange(len(head.starts)).repeat(head.stops - head.starts)
        good = ~np.isin(to_ids(places), bad)
        if good.any():
            return _as_ranges(np.resize(places[good], rows), np.resize(runs[good], rows))
    return None


def _as_ranges(places: Array, runs: Array) -> Ranges:
    """Consecutive rows are joined, but never across runs, which may lie in different blocks."""
    firsts = np.flatnonzero((np.diff(places, prepend=-2) != 1) | (np.diff(runs, prepend=-1) != 0))
    lengths = np.diff(firsts, append=len(places))
    return Ranges(places[firsts], places[firsts] + lengths)
