"""Decide whether one rate is above another, given the noise that a whole sweep shows.

Noise in a rate is a factor, so all of this works on logarithms. docs/measurement.md has the method.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median, variance
from typing import Literal, NamedTuple

from dlexp.results.schema import Ratio

EQUAL_WITHIN = 0.05

Outcome = Literal["faster", "equal within 5%", "too few runs to tell"]
FASTER: Outcome = "faster"
EQUAL: Outcome = "equal within 5%"
UNDECIDED: Outcome = "too few runs to tell"

# Epochs of one process cannot show how processes differ. They are taken to differ by this much.
_PROCESS_DEVIATION = 0.088
_PROCESS_FREEDOM = 6  # what that assumption counts for, where noisy epochs raise it
_BORROWED_FREEDOM = 4  # the most weight that the sweep's noise gets against a job's own
_OUTLIER = 10  # times the median variance; a noisier job counts as that noisy in the pool


class Observed(NamedTuple):
    """One job's rates: one for each repeat, or one for each later epoch if it ran once."""

    rates: Sequence[float]
    repeated: bool
    foreign_cpu_share: float = 0


class Estimate(NamedTuple):
    """The mean of a job's log rates, the variance of that mean, and its degrees of freedom."""

    mean: float
    variance: float
    freedom: float


class _Pool(NamedTuple):
    variance: float
    freedom: int


def _half_width(total_variance: float, freedom: float, alpha: float) -> float:
    """Return half the width of Student's interval."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(total_variance)


def interval(centre: float, values: Sequence[float]) -> list[float] | None:
    """Return the 95% interval of the values' mean, around `centre`, or None for one value."""
    if (count := len(values)) < 2:
        return None
    half = _half_width(variance(map(math.log, values)) / count, count - 1, 0.05)
    return [centre * math.exp(-half), centre * math.exp(half)]


def _pooled(groups: Sequence[Sequence[float]]) -> _Pool:
    parts = [(variance(logs), len(logs) - 1) for logs in groups if len(logs) > 1]
    if not parts:
        return _Pool(0, 0)
    most = _OUTLIER * median(part for part, _ in parts) or math.inf
    freedom = sum(count for _, count in parts)
    return _Pool(sum(min(part, most) * count for part, count in parts) / freedom, freedom)


def _blended(logs: Sequence[float], pool: _Pool) -> float:
    """The variance of one observation: the job's own, drawn toward that of the sweep."""
    own = len(logs) - 1
    if not own:
        return pool.variance
    borrowed = min(pool.freedom - own, _BORROWED_FREEDOM)
    return (own * variance(logs) + borrowed * pool.variance) / (own + borrowed)


def estimates(jobs: Sequence[Observed]) -> list[Estimate]:
    """Each job's estimate. Its variance is infinite if nothing in the sweep was measured twice."""
    logs = [[math.log(rate) for rate in job.rates] for job in jobs]
    repeats = _pooled([own for own, job in zip(logs, jobs, strict=True) if job.repeated])
    epochs = _pooled([own for own, job in zip(logs, jobs, strict=True) if not job.repeated])
    found = []
    for own, job in zip(logs, jobs, strict=True):
        if job.repeated:
            found.append(_of_repeats(own, repeats))
        elif repeats.freedom or epochs.freedom:
            found.append(_of_one_process(own, job.foreign_cpu_share, epochs, repeats))
        else:
            found.append(Estimate(fmean(own), math.inf, 0))
    return found


def _of_repeats(logs: list[float], repeats: _Pool) -> Estimate:
    """From the repeats alone, or with the assumption about processes if that says more.

    Two repeats alone say so little of the noise that they would decide less than one does.
    """
    measured, count = _blended(logs, repeats), len(logs)
    alone = Estimate(fmean(logs), measured / count, repeats.freedom)
    at_least = max(measured, _PROCESS_DEVIATION**2)
    helped = Estimate(fmean(logs), at_least / count, repeats.freedom + _PROCESS_FREEDOM)
    return min(alone, helped, key=lambda found: _half_width(found.variance, found.freedom, 0.01))


def _of_one_process(logs: list[float], foreign: float, epochs: _Pool, repeats: _Pool) -> Estimate:
    of_an_epoch = _blended(logs, epochs)
    assumed = _PROCESS_DEVIATION**2 + foreign**2
    total = of_an_epoch / len(logs) + max(assumed, of_an_epoch / 2, repeats.variance)
    # The assumed part has no sampling error, so steady epochs leave many degrees of freedom.
    measured_share = max(1 - assumed / total, 0.1)
    freedom = (epochs.freedom + repeats.freedom + _PROCESS_FREEDOM) / measured_share**2
    return Estimate(fmean(logs), total, freedom)


def assumed(job: Observed) -> Estimate:
    """For a lone observation, if epochs are taken to differ as much as processes do."""
    epochs = _Pool(_PROCESS_DEVIATION**2, 0)
    return _of_one_process([math.log(job.rates[0])], job.foreign_cpu_share, epochs, _Pool(0, 0))


def ratio_of(before: Estimate, after: Estimate, alpha: float = 0.05) -> Ratio:
    """After over before, with its interval if there is any measure of the noise."""
    gap, total = after.mean - before.mean, before.variance + after.variance
    if math.isinf(total):
        return Ratio(value=math.exp(gap))
    half = 0.0
    if total:
        welch = total**2 / sum(side.variance**2 / side.freedom for side in (before, after))
        # Both variances may come from one pool, and then their degrees of freedom do not add up.
        half = _half_width(total, min(welch, max(before.freedom, after.freedom)), alpha)
    return Ratio(value=math.exp(gap), low=math.exp(gap - half), high=math.exp(gap + half))


def ratio(before: Observed, after: Observed, alpha: float = 0.05) -> Ratio:
    """Return the rate of `after` over that of `before`, with the noise that these two show."""
    first, second = estimates([before, after])
    return ratio_of(first, second, alpha)


def is_equal(found: Ratio) -> bool:
    """Whether the whole interval lies within 5% of 1."""
    if found.low is None or found.high is None:
        return False
    return found.low >= 1 / (1 + EQUAL_WITHIN) and found.high <= 1 + EQUAL_WITHIN


def risk_of_a_pair(jobs: int) -> float:
    """The share of a 5% risk of calling any equal jobs different that each pair of them gets.

    A lone pair gets only half: a machine's slow minutes give noise heavier tails than a normal's.
    """
    return 0.05 / max(math.comb(jobs, 2), 2)


def outcome(slower: Estimate, faster: Estimate, alpha: float) -> Outcome:
    if (ratio_of(slower, faster, alpha).low or 0) > 1:
        return FASTER
    return EQUAL if is_equal(ratio_of(slower, faster)) else UNDECIDED
