"""Decides when to stop warming up and when to stop taking timing samples."""

import math
import time
from statistics import median
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple

# A sampler takes the given number of samples and returns their times in milliseconds.
Sampler = Callable[[int], List[float]]
Clock = Callable[[], float]

_TARGET = 0.005
_SHORTEST_MS = 1e-6  # stands in for a time that the clock rounds to 0
_BLOCK_MS = 10.0
_MAX_BLOCK = 50
_MIN_BLOCKS = 10
_MIN_LONG_BLOCKS = 3  # enough for a pooled process, if they last as long as ten usual blocks
_MIN_SAMPLES = 5
MAX_SAMPLES = 5000
_SETTLED = 0.02
CPU_WARM_UP_SECONDS = 0.1
# An H100 is up to 3% slower for the first quarter of a second of a new load. Its times are steady meanwhile,
# so they would look as if they had settled.
GPU_WARM_UP_SECONDS = 0.4


class SampleSeries(NamedTuple):
    times_ms: List[float]
    median: float
    interval: Optional[Tuple[float, float]]
    converged: bool


def median_interval(values: Sequence[float]) -> Optional[Tuple[float, float]]:
    """Returns the median's 95% confidence interval, or None if there are fewer than six values.

    The interval comes from order statistics, so it assumes no particular distribution.
    """
    count = len(values)
    if count < 6:
        return None
    skipped = max(0, int((count - 1.96 * math.sqrt(count) - 1) / 2))
    ordered = sorted(values)
    return ordered[skipped], ordered[-1 - skipped]


def block_size(sample_ms: float) -> int:
    return max(1, min(_MAX_BLOCK, int(_BLOCK_MS / max(sample_ms, _SHORTEST_MS))))


def warm_up(
    sample: Sampler, seconds: float, clock: Clock = time.perf_counter, least: float = CPU_WARM_UP_SECONDS
) -> float:
    """Runs until two consecutive blocks of samples agree, or time is up. Returns a typical sample's time."""
    start = clock()
    previous = sample(1)[0]
    while clock() - start + previous / 1000 < seconds:
        current = median(sample(block_size(previous)))
        if abs(current - previous) <= _SETTLED * current and clock() - start >= least:
            return current
        previous = current
    return previous


def measure(
    sample: Sampler, block: int, seconds: float, clock: Clock = time.perf_counter, is_pooled: bool = False
) -> SampleSeries:
    """Samples until the median is known to ±0.5%, or time is up.

    Neighbouring samples are correlated, so the interval is taken over the medians of blocks. If the result
    `is_pooled` with those of other processes, sampling stops as soon as the blocks are steady, because more
    of them would not narrow the interval across processes.
    """
    start = clock()
    times_ms: List[float] = []
    blocks: List[float] = []
    while True:
        taken = sample(block)
        times_ms += taken
        blocks.append(median(taken))
        elapsed = clock() - start
        converged = _is_steady(blocks, elapsed) if is_pooled else _is_precise(blocks)
        is_spent = elapsed >= seconds and len(times_ms) >= _MIN_SAMPLES
        if converged or is_spent or len(times_ms) >= MAX_SAMPLES:
            return SampleSeries(times_ms, median(times_ms), median_interval(blocks), converged)


def series_of(times_ms: List[float]) -> SampleSeries:
    """Summarises samples that are each long enough to be independent of their neighbours."""
    return SampleSeries(
        times_ms, median(times_ms), median_interval(times_ms), _uncertainty(times_ms) <= _TARGET
    )


def _is_precise(blocks: List[float]) -> bool:
    return len(blocks) >= _MIN_BLOCKS and _uncertainty(blocks) <= _TARGET


def _is_steady(blocks: List[float], elapsed: float) -> bool:
    least = _MIN_LONG_BLOCKS if elapsed >= _MIN_BLOCKS * _BLOCK_MS / 1000 else _MIN_BLOCKS
    return len(blocks) >= least and _uncertainty(blocks) <= _SETTLED


def _uncertainty(blocks: List[float]) -> float:
    """Returns how far the true median may be from that of the blocks, as a fraction of it."""
    centre = median(blocks)
    low, high = median_interval(blocks) or (min(blocks), max(blocks))
    return max(centre - low, high - centre) / max(centre, _SHORTEST_MS)
