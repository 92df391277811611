"""The share of its time that a training loop waits for data."""

NEGLIGIBLE = 0.05
"""Input is not the problem of a loop whose wait share is lower than this."""


def wait_share(wait_s: float, waits: int, step_s: float, steps: int) -> float | None:
    """Return the mean wait over the mean wait plus the mean step, or None if nothing was timed.

    Callers leave out each pass's first wait and first step, which start workers and compile. Means
    are compared, because a loop that ends with `break` has one more wait than it has steps.

    Args:
        wait_s: The total time of the waits.
        waits: Their number.
        step_s: The total time of the steps.
        steps: Their number.
    """
    if waits < 1 or steps < 1 or not wait_s + step_s:
        return None
    return wait_s / (wait_s + waits * step_s / steps)
