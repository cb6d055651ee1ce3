"""Collects a fixed-size histogram of a tensor's magnitudes, and chooses the range at which to clip it."""

import math
from collections.abc import Callable

import numpy as np

from bench.core.distance import EMPTY_WINDOW
from bench.core.graph import Array

_BINS = 4096
_LEVELS = 128
PERCENTILE = 99.999
_CANDIDATE_STEP = 8


class Histogram:
    """A histogram of the absolute values of one tensor, over any number of items.

    Its span is a power of two that doubles as needed, so the order of the items does not matter. Zeros are
    left out, because they are exact at any scale and after a ReLU they would outweigh all other values.
    """

    def __init__(self) -> None:
        self.largest = 0.0
        self._span = 2.0**-40
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: Array) -> None:
        sizes = np.abs(values.ravel())
        sizes = sizes[(sizes > 0) & (sizes < -EMPTY_WINDOW)]
        self.largest = max(self.largest, float(sizes.max(initial=0)))
        while self._span <= self.largest:
            self._span *= 2
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(axis=1), (0, _BINS // 2))
        self._counts += np.bincount((sizes * (_BINS / self._span)).astype(np.intp), minlength=_BINS)

    def by_max(self) -> float:
        return self.largest

    def by_percentile(self) -> float:
        totals = np.cumsum(self._counts)
        return self._edge(int(np.searchsorted(totals, totals[-1] * PERCENTILE / 100)) + 1)

    def by_entropy(self) -> float:
        """Returns the limit that minimises the KL divergence between the true and quantised values."""
        counts = np.trim_zeros(self._counts, "b").astype(np.float64)
        if len(counts) <= _LEVELS:
            return self.largest
        # Flatten spikes, which occur when a flat area of an image repeats one value. A spike falls in a
        # single quantisation level, and would otherwise pull the limit down until it had a level to itself.
        neighbours = np.lib.stride_tricks.sliding_window_view(np.pad(counts, 2, "edge"), 5)
        counts = np.minimum(counts, np.maximum(2 * np.median(neighbours, axis=1), 1))
        candidates = range(len(counts), _LEVELS - 1, -_CANDIDATE_STEP)
        return self._edge(min(candidates, key=lambda bins: _divergence(counts, bins)))

    def by_least_error(self) -> float:
        """Returns the limit at which the squared errors of clipping and of rounding have the least sum."""
        edges = np.arange(1, _BINS + 1)
        # The count, the sum and the sum of squares of the values below each edge.
        count, total, squares = (np.cumsum([0, *self._counts * (edges - 0.5) ** n]) for n in range(3))
        beyond = [sums[-1] - sums[1:] for sums in (count, total, squares)]
        clipping = beyond[2] - 2 * edges * beyond[1] + edges**2 * beyond[0]
        steps = edges / (_LEVELS - 1)
        lost = (steps / 2).astype(np.intp)  # values below this edge round to zero
        rounding = squares[lost] + (count[1:] - count[lost]) * steps**2 / 12
        return self._edge(int(np.argmin(clipping + rounding)) + 1)

    def _edge(self, bins: int) -> float:
        return min(self.largest, bins * self._span / _BINS)


def _divergence(counts: Array, bins: int) -> float:
    """Returns the Kullback-Leibler divergence caused by clipping at `bins` bins and quantising.

    Counts beyond the limit are added to the last bin.
    """
    clipped = counts[:bins].copy()
    clipped[-1] += counts[bins:].sum()
    is_used, levels = clipped > 0, np.arange(bins) * _LEVELS // bins
    share = np.bincount(levels, counts[:bins]) / np.maximum(np.bincount(levels, is_used), 1)
    true, rounded = clipped[is_used], share[levels][is_used]
    if not rounded.all():
        return math.inf
    return float(np.sum(true * np.log(true / rounded)) / true.sum())


METHODS: dict[str, Callable[[Histogram], float]] = {
    "max": Histogram.by_max,
    "percentile": Histogram.by_percentile,
    "entropy": Histogram.by_entropy,
    "mse": Histogram.by_least_error,
}
