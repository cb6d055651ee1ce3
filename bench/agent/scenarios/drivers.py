"""Defines the drivers. A driver runs the agent's engines in a loop, and times each phase of that loop."""

import time
from functools import partial
from statistics import mean, median
from typing import Dict, List, Mapping, Sequence, Tuple, Type, cast

from .. import timing
from ..backends.base import MAX_NAME, Engine, LayerTimes, Profiler
from ..backends.decoding import DECODER, Decoder
from ..wire import MAIN, Arrays, Fields

Phases = Dict[str, Fields]  # the timing figures of each phase, by its name

_LAUNCH_BOUND = 0.9
_BURST_MS = 10.0
_MAX_PROFILED_RUNS = 50
_LEAST_GENERATIONS = 6  # the fewest that give an interval
_WARM_UP_STEPS = 4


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


def median_layer_times(profiler: Profiler, seconds: float) -> LayerTimes:
    """Returns each layer's median time, leaving out the first inference as a warm-up."""
    profiler.run()
    start = time.perf_counter()
    for _ in range(_MAX_PROFILED_RUNS):
        profiler.run()
        if time.perf_counter() - start >= seconds:
            break
    return [(name[:MAX_NAME], median(times[1:] or times)) for name, times in profiler.finish()]


def figures_of(samples: timing.SampleSeries, method: str, seconds: float) -> Fields:
    """Returns the figures that every phase must have. `seconds` is how long its timing took."""
    return {
        "seconds": seconds,
        "method": method,
        "median_ms": samples.median,
        "sustained_ms": mean(samples.times_ms),
        "samples_ms": samples.times_ms,
        "interval_ms": samples.interval,
        "converged": samples.converged,
        "hit_the_sample_cap": len(samples.times_ms) >= timing.MAX_SAMPLES,
    }


class Driver:
    """Times the engines, and can then keep them busy while the sensors are read."""

    phases: Sequence[str] = ()  # the host refuses a reply that lacks one of these

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self.engines = engines

    def measure(self, seconds: float, is_pooled: bool) -> Tuple[Phases, Arrays]:
        """Returns the figures of each phase, and the outputs of the last timed run.

        `seconds` and `is_pooled` say when to stop, as in `timing.measure`.
        """
        raise NotImplementedError

    def exercise(self) -> int:
        """Keeps the device busy for a moment, and returns how many times it went through the loop."""
        raise NotImplementedError

    def figures_when_throttled(self) -> Phases:
        """Returns the figures to replace if the device was throttled during `exercise`."""
        return {}


class Repeat(Driver):
    """Repeats the main engine's last input, for the latency, the throughput and the time with copies."""

    phases = ("inference",)

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        super().__init__(engines)
        self._engine = engines[MAIN]
        self._runs = 1
        self._enqueueing_ms: List[float] = []
        self._exercised_ms: List[float] = []  # the mean time per inference in each call of `exercise`

    def measure(self, seconds: float, is_pooled: bool) -> Tuple[Phases, Arrays]:
        engine, started = self._engine, time.perf_counter()
        sample = partial(latencies, engine)
        least = timing.GPU_WARM_UP_SECONDS if engine.is_queued else timing.CPU_WARM_UP_SECONDS
        typical = timing.warm_up(sample, seconds / 4, least=least)
        engine.forget_outputs()
        samples = timing.measure(sample, timing.block_size(typical), seconds, is_pooled=is_pooled)
        figures = figures_of(samples, engine.method, time.perf_counter() - started)
        outputs = engine.outputs()
        if engine.is_queued:
            figures.update(self._through_a_queue(typical, seconds))
        return {"inference": figures}, outputs

    def exercise(self) -> int:
        self._exercised_ms.append(self._burst())
        return self._runs + 1

    def figures_when_throttled(self) -> Phases:
        if not self._engine.is_queued:
            return {}
        # A power cap acts only after the throughput has been measured, so use these later times.
        later_half = self._exercised_ms[len(self._exercised_ms) // 2 :]
        return {"inference": {"sustained_ms": mean(later_half)}}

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


class Generate(Driver):
    """Generates from the decoder's last prompt again and again, and notes when each token is ready."""

    # A sample of "later_tokens" is the mean of one generation's steps. "each_token" has every step.
    phases = ("generation", "first_token", "later_tokens", "each_token")

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        super().__init__(engines)
        self._decoder = cast(Decoder, engines[DECODER])

    def measure(self, seconds: float, is_pooled: bool) -> Tuple[Phases, Arrays]:
        decoder, started = self._decoder, time.perf_counter()
        least = timing.GPU_WARM_UP_SECONDS if decoder.is_queued else timing.CPU_WARM_UP_SECONDS
        self._token_times(min(_WARM_UP_STEPS, decoder.sizes.new_tokens))
        while time.perf_counter() - started < min(least, seconds / 4):
            self._token_times(decoder.sizes.new_tokens)
        runs: List[List[float]] = []
        end = time.perf_counter() + seconds
        while len(runs) < (1 if is_pooled else _LEAST_GENERATIONS) or time.perf_counter() < end:
            runs.append(self._token_times(decoder.sizes.new_tokens))
            if len(runs) >= timing.MAX_SAMPLES:
                break
        samples = {
            "generation": [sum(run) for run in runs],
            "first_token": [run[0] for run in runs],
            "later_tokens": [mean(run[1:]) for run in runs],
            "each_token": [ms for run in runs for ms in run[1:]],
        }
        elapsed = time.perf_counter() - started
        phases = {
            name: figures_of(timing.series_of(ms), decoder.method, elapsed) for name, ms in samples.items()
        }
        return phases, decoder.outputs()

    def exercise(self) -> int:
        self._decoder.round_trip()
        return 1

    def _token_times(self, count: int) -> List[float]:
        """Generates `count` tokens, and returns the milliseconds that each took."""
        decoder = self._decoder
        marks = decoder.marks(count + 1)
        decoder.record(marks[0])
        decoder.prefill()
        decoder.record(marks[1])
        for mark in marks[2:]:
            decoder.step()
            decoder.record(mark)
        decoder.wait()
        return [decoder.elapsed_ms(start, end) for start, end in zip(marks, marks[1:])]


DRIVERS: Dict[str, Type[Driver]] = {"repeat": Repeat, "generate": Generate}
