"""95% confidence intervals of rates and of their ratios."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from dlexp.results.schema import Ratio


def reach(total_variance: float, freedom: float, alpha: float) -> float:
    """Half the width of Student's interval."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(total_variance)


def _welch(variances: Sequence[tuple[float, int]], alpha: float) -> float:
    """Half an interval's width, from each mean's variance and count."""
    if not (total := sum(part for part, _ in variances)):
        return 0
    return reach(total, total**2 / sum(part**2 / (count - 1) for part, count in variances), alpha)


def interval(centre: float, values: Sequence[float]) -> list[float] | None:
    """On a log scale, since noise in a rate is a factor."""
    if (count := len(values)) < 2:
        return None
    half = _welch([(variance(map(math.log, values)) / count, count)], 0.05)
    return [centre * math.exp(-half), centre * math.exp(half)]


def ratio(before: Sequence[float], after: Sequence[float], alpha: float = 0.05) -> Ratio:
    """Of the geometric means: after over before."""
    logs = [[math.log(value) for value in side] for side in (before, after)]
    gap = fmean(logs[1]) - fmean(logs[0])
    if min(map(len, logs)) < 2:
        return Ratio(value=math.exp(gap))
    half = _welch([(variance(side) / len(side), len(side)) for side in logs], alpha)
    return Ratio(value=math.exp(gap), low=math.exp(gap - half), high=math.exp(gap + half))
