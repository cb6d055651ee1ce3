"""When to stop warming up, and when to stop sampling."""

import math
import time
from statistics import median
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple

# Takes that many samples, in milliseconds.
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
# An H100 under a new load is up to 3% slower for a quarter of a second, and steadily so.
GPU_WARM_UP_SECONDS = 0.4


class Series(NamedTuple):
    samples: List[float]
    median: float
    interval: Optional[Tuple[float, float]]
    converged: bool


def median_interval(values: Sequence[float]) -> Optional[Tuple[float, float]]:
    """The median's 95% interval by order statistics, which assume no distribution. It needs six values."""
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
    """Runs until two blocks in a row agree, or time is up. Gives the time of one sample."""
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
