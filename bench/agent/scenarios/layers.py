"""Times each layer with the runtime's own profiler."""

import time
from statistics import median

from ..backends.base import MAX_NAME, LayerTimes, Profiler

_MAX_RUNS = 50


def median_times(profiler: Profiler, seconds: float) -> LayerTimes:
    """Returns each layer's median time, leaving out the first inference as a warm-up."""
    profiler.run()
    start = time.perf_counter()
    for _ in range(_MAX_RUNS):
        profiler.run()
        if time.perf_counter() - start >= seconds:
            break
    return [(name[:MAX_NAME], median(times[1:] or times)) for name, times in profiler.finish()]
