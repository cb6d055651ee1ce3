"""Times an engine on several streams at once, each of which runs its own instance of the engine."""

import time
from statistics import median
from typing import List, Tuple

from .. import timing
from ..backends.base import Engine
from ..wire import Arrays, Fields
from .drivers import burst_length, latencies

_TRIAL_RUNS = 5


def time_streams(engine: Engine, count: int, seconds: float) -> Tuple[Fields, Arrays]:
    """Returns the timing figures, and each stream's outputs under the key `<stream index>/<output name>`."""
    runs = burst_length(median(latencies(engine, _TRIAL_RUNS)))
    streams = [engine]
    try:
        while len(streams) < count:
            streams.append(streams[-1].twin())
        for stream in streams:
            stream.forget_outputs()
        each_ms: List[float] = []

        def sample(rounds: int) -> List[float]:
            return [_round(streams, runs, each_ms) for _ in range(rounds)]

        timing.warm_up(sample, seconds / 4)
        del each_ms[:]
        figures = {"sustained_ms": timing.measure(sample, 1, seconds).median, "median_ms": median(each_ms)}
        return figures, {
            f"{index}/{name}": values
            for index, stream in enumerate(streams)
            for name, values in stream.outputs().items()
        }
    finally:
        for stream in streams[1:]:
            stream.close()


def _round(streams: List[Engine], runs: int, each_ms: List[float]) -> float:
    """Enqueues `runs` inferences on every stream, and returns the wall-clock milliseconds per inference.

    Each stream's own time per inference is appended to `each_ms`.
    """
    marked = [(stream, stream.marks(2)) for stream in streams]
    began = time.perf_counter()
    for stream, (start, _) in marked:
        stream.record(start)
    for _ in range(runs):
        for stream in streams:
            stream.enqueue()
    for stream, (_, end) in marked:
        stream.record(end)
    for stream in streams:
        stream.wait()
    elapsed = (time.perf_counter() - began) * 1000
    each_ms.extend(stream.elapsed_ms(start, end) / runs for stream, (start, end) in marked)
    return elapsed / (runs * len(streams))
