"""Record the slowest reads and stages, from which a result explains its stalls."""

from typing import NamedTuple

SLOW_S = 0.25
"""A read or stage that takes more seconds than this is recorded, since it may explain a stall."""
_MOST_SLOW = 200


class SlowSpan(NamedTuple):
    """A read or a stage that took longer than `SLOW_S`.

    The times come from `perf_counter`, which all processes of a machine share. Only a read has a
    `key`.
    """

    start: float
    stop: float
    stage: str
    key: str = ""


def keep_slowest(spans: list[SlowSpan]) -> list[SlowSpan]:
    """Return the spans, cut to the longest `_MOST_SLOW` once there are twice as many."""
    if len(spans) <= 2 * _MOST_SLOW:
        return spans
    return sorted(spans, key=lambda span: span.start - span.stop)[:_MOST_SLOW]
