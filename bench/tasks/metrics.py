"""Computes metrics with 95% intervals, and their paired change from the reference on the same items."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from bench.core.graph import Array
from bench.results.schema import Z_95, Metric

_RESAMPLES = 200
Estimate = tuple[float, list[float]]  # a value and its interval
Weighted = Callable[[Array], float]  # gives a score from the number of times that each item counts


def share(hits: Array, reference_hits: Array | None = None) -> Metric:
    """Returns the percentage of correct items as a metric."""
    metric = Metric(*percent(hits))
    if reference_hits is None:
        return metric
    return _compared(metric, percent(reference_hits), paired_change(hits, reference_hits))


def average(
    values: Array, reference_values: Array | None = None, *, unit: str = "", is_higher_better: bool
) -> Metric:
    """Returns the mean of a per-item value as a metric."""
    metric = Metric(*_mean(values), unit=unit, is_higher_better=is_higher_better)
    if reference_values is None:
        return metric
    return _compared(metric, _mean(reference_values), _mean(values.astype(np.float64) - reference_values))


def bounded(metric: Metric, low: float, high: float) -> Metric:
    """Returns the metric with its interval inside the values that it can take."""
    return replace(metric, interval=[min(high, max(low, end)) for end in metric.interval])


def average_percent(values: Array, reference_values: Array | None) -> Metric:
    return bounded(average(values, reference_values, unit="%", is_higher_better=True), 0, 100)


def resampled(score: Weighted, reference: Weighted | None, count: int) -> Metric:
    """Returns a percentage that is not a mean over the `count` items, with a paired bootstrap's intervals."""
    ours = _bootstrap(score, count)
    metric = Metric(*_with_interval(ours))
    if reference is None:
        return metric
    theirs = _bootstrap(reference, count)
    return _compared(metric, _with_interval(theirs), _with_interval(ours - theirs))


def ratio_of(parts: Array, wholes: Array) -> Weighted:
    """The sum of the items' parts over the sum of their wholes."""
    return lambda weights: float(weights @ parts / (weights @ wholes or 1))


def mean_ratio_of(parts: Array, wholes: Array, if_empty: float) -> Weighted:
    """The mean of that ratio over the classes that occur. Both arrays have a column for each class."""

    def score(weights: Array) -> float:
        above, below = (weights.astype(side.dtype) @ side for side in (parts, wholes))
        return float(np.mean(above[below > 0] / below[below > 0])) if below.any() else if_empty

    return score


def _compared(metric: Metric, reference: Estimate, change: Estimate) -> Metric:
    metric = replace(metric, reference=reference[0], reference_interval=reference[1])
    return replace(metric, change=change[0], change_interval=change[1])


def _bootstrap(score: Weighted, count: int) -> Array:
    """Returns the score of the set itself, and then that of each draw. Every call makes the same draws."""
    generator = np.random.default_rng(0)
    draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    return np.array([100 * score(times) for times in chain([np.ones(count, int)], draws)])


def _with_interval(scores: Array) -> Estimate:
    value, samples = scores[0], scores[1:]
    low, high = np.percentile([value, *samples[np.isfinite(samples)]], (2.5, 97.5))
    return round(float(value), 4), [round(float(min(low, value)), 2), round(float(max(high, value)), 2)]


def _mean(values: Array) -> Estimate:
    mean = float(values.mean(dtype=np.float64))
    spread = float(values.std(dtype=np.float64, ddof=1)) if len(values) > 1 else abs(mean)
    reach = Z_95 * spread / math.sqrt(len(values))
    return mean, [mean - reach, mean + reach]


def percent(hits: Array) -> Estimate:
    """Returns the percentage of hits and its 95% Wilson interval, which stays valid near 0 and 100."""
    count, share = len(hits), float(hits.mean())
    centre = (share + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + (Z_95 / (2 * count)) ** 2) / (1 + Z_95**2 / count)
    return round(100 * share, 3), [round(100 * max(0, centre - reach), 2), round(100 * (centre + reach), 2)]


def paired_change(hits: Array, theirs: Array) -> Estimate:
    """Returns the change from `theirs` to `hits` on the same items, in percentage points.

    The second value is the change's 95% interval, by Agresti and Min's method.
    """
    gained, lost, count = (hits & ~theirs).sum() + 0.5, (theirs & ~hits).sum() + 0.5, len(hits) + 2
    centre = (gained - lost) / count
    reach = Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    ends = [round(100 * float(np.clip(end, -1, 1)), 2) for end in (centre - reach, centre + reach)]
    return round(100 * float(hits.mean() - theirs.mean()), 3), ends
