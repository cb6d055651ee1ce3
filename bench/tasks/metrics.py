"""Computes metrics with 95% intervals, and their paired change from the reference on the same items."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from bench.core.graph import Array
from bench.results.schema import Z_95, Metric

_RESAMPLES = 200


def share(hits: Array, reference_hits: Array | None = None) -> Metric:
    """Returns the percentage of correct items as a metric."""
    if reference_hits is None:
        return Metric(*percent(hits))
    return Metric(*percent(hits), "%", True, *percent(reference_hits), *paired_change(hits, reference_hits))


def average(
    values: Array, reference_values: Array | None = None, *, unit: str = "", is_higher_better: bool
) -> Metric:
    """Returns the mean of a per-item value as a metric."""
    if reference_values is None:
        return Metric(*_mean(values), unit, is_higher_better)
    change = _mean(values.astype(np.float64) - reference_values)
    return Metric(*_mean(values), unit, is_higher_better, *_mean(reference_values), *change)


def bounded(metric: Metric, low: float, high: float) -> Metric:
    """Returns the metric with its interval inside the values that it can take."""
    return replace(metric, interval=[min(high, max(low, end)) for end in metric.interval])


def resampled(
    score: Callable[[Array], float], reference: Callable[[Array], float] | None, count: int
) -> Metric:
    """Returns a percentage that is not a mean over items, with intervals from a paired bootstrap.

    Each function computes it from the number of times that each of the `count` items is drawn.
    """
    generator = np.random.default_rng(0)
    draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    sides = [score, *filter(None, [reference])]
    table = 100 * np.array([[side(times) for side in sides] for times in chain([np.ones(count, int)], draws)])
    columns = [*table.T, *([table[:, 0] - table[:, 1]] if reference else [])]
    first, *others = (_with_interval(column[0], column[1:]) for column in columns)
    return Metric(*first, "%", True, *others[0], *others[1]) if others else Metric(*first)


def _with_interval(value: float, samples: Array) -> tuple[float, list[float]]:
    low, high = np.percentile([value, *samples[np.isfinite(samples)]], (2.5, 97.5))
    return round(float(value), 4), [round(float(min(low, value)), 2), round(float(max(high, value)), 2)]


def _mean(values: Array) -> tuple[float, list[float]]:
    mean = float(values.mean(dtype=np.float64))
    spread = float(values.std(dtype=np.float64, ddof=1)) if len(values) > 1 else abs(mean)
    reach = Z_95 * spread / math.sqrt(len(values))
    return mean, [mean - reach, mean + reach]


def percent(hits: Array) -> tuple[float, list[float]]:
    """Returns the percentage of hits and its 95% Wilson interval, which stays valid near 0 and 100."""
    count, share = len(hits), float(hits.mean())
    centre = (share + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + (Z_95 / (2 * count)) ** 2) / (1 + Z_95**2 / count)
    return round(100 * share, 3), [round(100 * max(0, centre - reach), 2), round(100 * (centre + reach), 2)]


def paired_change(hits: Array, theirs: Array) -> tuple[float, list[float]]:
    """Returns the change from `theirs` to `hits` on the same items, in percentage points.

    The second value is the change's 95% interval, by Agresti and Min's method.
    """
    gained, lost, count = (hits & ~theirs).sum() + 0.5, (theirs & ~hits).sum() + 0.5, len(hits) + 2
    centre = (gained - lost) / count
    reach = Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    ends = [round(100 * float(np.clip(end, -1, 1)), 2) for end in (centre - reach, centre + reach)]
    return round(100 * float(hits.mean() - theirs.mean()), 3), ends
