"""Decides when to stop warming up and when to stop taking timing samples."""

import math
import time
from statistics import median
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple

# A sampler takes the given number of samples and returns their times in milliseconds.
Sampler = Callable[[int], List[float]]
Clock = Callable[[], float]

TARGET = 0.005
_BLOCK_MS = 10.0
_MAX_BLOCK = 50
_MIN_BLOCKS = 10
_MIN_SAMPLES = 5
MAX_SAMPLES = 5000
_SETTLED = 0.02
CPU_WARM_UP_SECONDS = 0.1
# An H100 is up to 3% slower for the first quarter of a second of a new load. Its times are steady meanwhile,
# so they would look as if they had settled.
GPU_WARM_UP_SECONDS = 0.4


class Series(NamedTuple):
    samples: List[float]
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
    return max(1, min(_MAX_BLOCK, int(_BLOCK_MS / max(sample_ms, 1e-6))))


def warm_up(
    sample: Sampler, seconds: float, clock: Clock = time.perf_counter, least: float = CPU_WARM_UP_SECONDS
) -> float:
    """Runs until two consecutive blocks of samples agree, or time is up. Returns a typical sample's time."""
    start = clock()
    previous = sample(1)[0]
    while clock() - start < seconds:
        current = median(sample(block_size(previous)))
        if abs(current - previous) <= _SETTLED * current and clock() - start >= least:
            return current
        previous = current
    return previous


def measure(sample: Sampler, block: int, seconds: float, clock: Clock = time.perf_counter) -> Series:
    """Samples until the median is known to ±0.5%, or time is up.

    Neighbouring samples are correlated, so the interval is taken over the medians of blocks.
    """
    start = clock()
    samples: List[float] = []
    blocks: List[float] = []
    while True:
        taken = sample(block)
        samples += taken
        blocks.append(median(taken))
        interval = median_interval(blocks)
        converged = len(blocks) >= _MIN_BLOCKS and _is_tight(interval, median(blocks))
        is_spent = clock() - start >= seconds and len(samples) >= _MIN_SAMPLES
        if converged or is_spent or len(samples) >= MAX_SAMPLES:
            return Series(samples, median(samples), interval, converged)


def _is_tight(interval: Optional[Tuple[float, float]], centre: float) -> bool:
    return interval is not None and max(centre - interval[0], interval[1] - centre) <= TARGET * centre
