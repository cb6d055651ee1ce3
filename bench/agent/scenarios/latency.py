"""Times back-to-back inferences to find the latency, the throughput and the end-to-end time with copies."""

import time
from functools import partial
from statistics import mean, median
from typing import List, Optional, Tuple

from .. import timing
from ..backends.base import Engine
from ..wire import Arrays, Fields

_LAUNCH_BOUND = 0.9
_BURST_MS = 10.0


def latencies(engine: Engine, count: int) -> List[float]:
    """Returns the milliseconds taken by each of `count` inferences, enqueuing them all before it waits."""
    marks = engine.marks(2 * count)
    pairs = list(zip(marks[:count], marks[count:]))
    for start, end in pairs:
        engine.record(start)
        engine.enqueue()
        engine.record(end)
    engine.wait()
    return [engine.elapsed_ms(start, end) for start, end in pairs]


def round_trips(engine: Engine, count: int) -> List[float]:
    """Returns the milliseconds taken by each of `count` inferences, with their copies."""
    samples = []
    for _ in range(count):
        began = time.perf_counter()
        engine.round_trip()
        samples.append((time.perf_counter() - began) * 1000)
    return samples


def burst_length(latency_ms: float) -> int:
    return max(2, int(_BURST_MS / max(latency_ms, 1e-4)))


def latency_fields(series: timing.Series, started: Optional[float] = None) -> Fields:
    return {
        "seconds": started and time.perf_counter() - started,
        "median_ms": series.median,
        "samples_ms": series.samples,
        "interval_ms": series.interval,
        "converged": series.converged,
        "hit_the_sample_cap": len(series.samples) >= timing.MAX_SAMPLES,
    }


class BackToBack:
    """Times an engine, and can then keep it busy while the sensors are read."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._runs = 1
        self._enqueueing_ms: List[float] = []
        self.exercised_ms: List[float] = []  # the mean time per inference in each call of `exercise`

    def measure(self, seconds: float) -> Tuple[Fields, Arrays]:
        """Returns the timing figures, and the outputs of the last timed inference."""
        engine, started = self._engine, time.perf_counter()
        sample = partial(latencies, engine)
        least = timing.GPU_WARM_UP_SECONDS if engine.is_queued else timing.CPU_WARM_UP_SECONDS
        typical = timing.warm_up(sample, seconds / 4, least=least)
        engine.forget_outputs()
        series = timing.measure(sample, timing.block_size(typical), seconds)
        figures = dict(
            latency_fields(series, started), method=engine.method, sustained_ms=mean(series.samples)
        )
        outputs = engine.outputs()
        if engine.is_queued:
            figures.update(self._through_a_queue(typical, seconds))
        return figures, outputs

    def exercise(self) -> int:
        """Runs a short burst to keep the device busy, and returns the number of inferences that it ran."""
        self.exercised_ms.append(self._burst())
        return self._runs + 1

    def _through_a_queue(self, typical_ms: float, seconds: float) -> Fields:
        self._runs = burst_length(typical_ms)
        sustained = timing.measure(lambda count: [self._burst() for _ in range(count)], 1, seconds / 2)
        end_to_end = timing.measure(
            partial(round_trips, self._engine), timing.block_size(typical_ms), seconds / 4
        )
        is_launch_bound = median(self._enqueueing_ms) > _LAUNCH_BOUND * sustained.median
        return {
            "sustained_ms": sustained.median,
            "end_to_end_ms": end_to_end.median,
            "launch_remedy": self._engine.launch_remedy if is_launch_bound else None,
        }

    def _burst(self) -> float:
        """Returns the mean time per inference over a burst, so that reading the clock adds no overhead."""
        engine = self._engine
        start, end = engine.marks(2)
        # Enqueue one inference first, so that the device is already busy when the burst starts. Only this
        # call of `enqueue` is timed, because later calls may wait for room in the queue.
        began = time.perf_counter()
        engine.enqueue()
        self._enqueueing_ms.append((time.perf_counter() - began) * 1000)
        engine.record(start)
        for _ in range(self._runs):
            engine.enqueue()
        engine.record(end)
        engine.wait()
        return engine.elapsed_ms(start, end) / self._runs
